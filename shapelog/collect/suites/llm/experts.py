"""Expert layers as grouped products, with a routing that stands in for a trained router's."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Experts' popularity is log-normal. At this spread the busiest of 128 gets about three times the
# mean. It is a plausible figure, and is not fitted to any checkpoint.
_POPULARITY_SIGMA = 0.5
_MAX_DRAWN_TOKENS = 1 << 15  # more tokens than this repeat the same draws


def expert_layers(network: Any) -> list[Any]:
    """The modules that hold every expert's weights in one [experts, ., .] tensor."""
    return [
        module
        for module in network.modules()
        if hasattr(module, "is_transposed") and hasattr(module, "down_proj")
    ]


def projection_names(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if hasattr(layer, "gate_up_proj") else "up_proj", "down_proj"


def use_grouped_products(network: Any, tokens: int) -> set[str]:
    """`tokens` is the number in one step. Gives the caveats that follow."""
    layers = expert_layers(network)
    if not layers:
        return set()
    network.set_experts_implementation("grouped_mm")
    routing = functools.cache(draw_routing)
    if top_k := getattr(network.config, "num_experts_per_tok", None):
        # Drawn now, or else in a warm-up step, so that the recorded step has no call of ours.
        routing(tokens, top_k, layers[0].down_proj.size(0), network.device)

    def reroute(layer: Any, args: tuple) -> tuple:
        hidden_states, chosen, *others = args
        experts = layer.down_proj.size(0)
        return hidden_states, routing(*chosen.shape, experts, chosen.device), *others

    for layer in layers:
        layer.register_forward_pre_hook(reroute)
    return {"routing"}


def draw_routing(tokens: int, top_k: int, experts: int, device: torch.device) -> Tensor:
    """[tokens, top_k] distinct experts. NumPy draws them, so the simulator knows the values."""
    generator = np.random.default_rng(0)
    log_popularity = generator.normal(0, _POPULARITY_SIGMA, experts)
    # The top k after Gumbel noise are a sample without replacement.
    scores = log_popularity + generator.gumbel(size=(min(tokens, _MAX_DRAWN_TOKENS), experts))
    chosen = np.argpartition(-scores, top_k - 1)[:, :top_k]
    return torch.from_numpy(np.resize(chosen, (tokens, top_k))).to(device)
