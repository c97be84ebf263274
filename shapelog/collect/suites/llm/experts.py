"""Expert layers as grouped products, with a routing that stands in for a trained router's."""

import inspect
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapelog._torch import llm as private
from shapelog.core.caveats import Caveat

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


def route_dense_experts(network: Any) -> None:
    """Llama 4's layers multiply every token by every expert. These multiply it by its own."""
    from transformers.integrations import use_experts_implementation

    @use_experts_implementation(is_transposed=True)
    class RoutedExperts(nn.Module):
        def __init__(self, config: Any, dense: Any) -> None:
            super().__init__()
            self.num_experts, self.act_fn = dense.num_experts, dense.act_fn
            self.gate_up_proj, self.down_proj = dense.gate_up_proj, dense.down_proj

    for block in list(network.modules()):
        if type(block).__name__ == "Llama4TextMoe":
            block.experts = RoutedExperts(SimpleNamespace(), block.experts)
            private.choose_grouped_products(block.experts)
            block.forward = MethodType(_scale_then_route, block)


def _scale_then_route(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    rows = hidden_states.reshape(-1, hidden_states.size(-1))
    logits = F.linear(rows, block.router.weight)
    scores, chosen = logits.topk(block.top_k, dim=1)
    scaled = (rows.unsqueeze(1) * scores.sigmoid().unsqueeze(2)).flatten(0, 1)
    routed = block.experts(scaled, chosen.view(-1, 1), scaled.new_ones(len(scaled), 1))
    return block.shared_expert(rows) + routed.view(*chosen.shape, -1).sum(1), logits


class _Routing:
    """A hook that gives every layer the same drawn experts, and their loads."""

    def __init__(self) -> None:
        self._drawn: dict[tuple, tuple[Tensor, list[int]]] = {}

    def drawn(self, *sizes: int, device: torch.device) -> tuple[Tensor, list[int]]:
        if sizes not in self._drawn:
            chosen = draw_routing(*sizes)
            loads = np.bincount(chosen.ravel(), minlength=sizes[-1]).tolist()
            self._drawn[sizes] = torch.from_numpy(chosen).to(device), loads
        return self._drawn[sizes]

    def __call__(self, layer: Any, args: tuple) -> tuple:
        hidden_states, chosen, *others = args
        chosen, loads = self.drawn(*chosen.shape, layer.num_experts, device=chosen.device)
        if not torch.compiler.is_compiling():
            layer.loads = loads
        return hidden_states, chosen, *others


def _routed_layers(network: Any) -> list[Any]:
    """Some loop over their experts, and are given the chosen ones in the same way."""
    grouped = expert_layers(network)
    return grouped or [
        module
        for module in network.modules()
        if hasattr(module, "num_experts")
        and list(inspect.signature(module.forward).parameters)[1:2] == ["top_k_index"]
    ]


def use_grouped_products(network: Any) -> set[str]:
    """Gives the caveats that follow."""
    layers, network.routing = _routed_layers(network), _Routing()
    for layer in expert_layers(network):
        private.choose_grouped_products(layer)
    for layer in layers:
        layer.register_forward_pre_hook(network.routing)
    return {Caveat.ROUTING} if layers else set()


def draw_ahead(network: Any, tokens: int) -> None:
    """For a step with no warm-up, which is to hold no call of ours."""
    top_k = getattr(network.config.get_text_config(), "num_experts_per_tok", None)
    for layer in _routed_layers(network)[:1] if top_k else ():
        network.routing.drawn(tokens, top_k, layer.num_experts, device=network.device)


def draw_routing(tokens: int, top_k: int, experts: int) -> np.ndarray:
    """[tokens, top_k] distinct experts. NumPy draws them, so the simulator knows the values."""
    generator = np.random.default_rng(0)
    log_popularity = generator.normal(0, _POPULARITY_SIGMA, experts)
    # The top k after Gumbel noise are a sample without replacement.
    scores = log_popularity + generator.gumbel(size=(min(tokens, _MAX_DRAWN_TOKENS), experts))
    chosen = np.argpartition(-scores, top_k - 1)[:, :top_k]
    return np.resize(chosen, (tokens, top_k))
