"""What the suite's models and `hf:` ones share: from transformers' network to a served one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shapelog.collect.suites.llm import attention, experts, fp8, norms, parallel, quantized
from shapelog.collect.suites.llm.schemes import FP8_BLOCKS, Recipe, read_recipe
from shapelog.collect.suites.llm.versions import has_transformers_5, require_transformers_5
from shapelog.collect.suites.protocol import Request, Skip
from shapelog.core.caveats import Caveat

_WEIGHT_DTYPES = {"bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp16": torch.float16}
_WEIGHT_SPREAD = 0.02


@dataclass
class Adaptation:
    """What is to be said of a network that `adapt` has changed."""

    caveats: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    precision: str | None = None  # of its weights, if they are quantized


def weight_dtype(request: Request) -> torch.dtype:
    return _WEIGHT_DTYPES.get(request.dtype, torch.float32)


def _quantization_settings(config: Any) -> dict[str, Any] | None:
    settings = getattr(config, "quantization_config", None)
    settings = settings or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )
    return settings and {"expert_dtype": getattr(config, "expert_dtype", None), **settings}


def recipe_of(config: Any, request: Request) -> Recipe | None:
    """What the run's weights are stored in. Training needs them unquantized."""
    if request.mode == "train":
        return None
    if request.dtype == "fp8":
        return FP8_BLOCKS
    if request.unquantized or not (settings := _quantization_settings(config)):
        return None
    return read_recipe(settings, request.model)


def check(config: Any, request: Request) -> None:
    """Refuses what the config rules out, before anything is built."""
    parallel.check_sizes(config, request)
    recipe_of(config, request)


@contextlib.contextmanager
def without_weights(device: str) -> Iterator[None]:
    """Buffers are real, but parameters are on `meta`: only a rank's quantized part need fit."""
    require_transformers_5("a quantized model")
    from transformers.initialization import no_init_weights

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:
            return parameter
        return nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))

    with (
        torch.device(device),
        no_init_weights(),
        nn.modules.module.register_module_parameter_registration_hook(to_meta),  # type: ignore[arg-type]
    ):
        yield


def adapt(network: Any, request: Request, device: str) -> Adaptation:
    """Shards and quantizes it, draws any weights that it lacks, and chooses its kernels."""
    done, recipe = Adaptation(), recipe_of(network.config, request)
    is_served = network.can_generate() and has_transformers_5()
    if is_served:
        experts.route_dense_experts(network)
    done.caveats |= parallel.shard(network, request)
    if request.dtype == "fp8":
        fp8.check_card(device)
    if recipe is not None:
        caveats, done.precision = quantized.quantize(network, recipe, torch.device(device))
        done.caveats |= caveats
        if done.precision is None and request.dtype == "fp8":
            raise Skip("has no linear layer in its blocks that can run in fp8; use --dtype bf16")
        if recipe.has_quantized_cache:
            done.notes.append("its KV cache is not quantized, as torch's attention cannot read one")
    _draw_weights(network, device)
    if is_served:
        done.caveats |= attention.use_fused_kernels(network, request.mode)
        done.caveats |= experts.use_grouped_products(network)
    if is_served and request.mode == "decode":
        norms.use_fused_norms(network)
    if request.dtype == "fp8" and recipe is None:
        done.caveats |= fp8.convert_for_training(network)
        done.precision = "fp8"
    if _quantization_settings(network.config) and recipe in (None, FP8_BLOCKS):
        used = "fp8 with a scale for each row" if request.dtype == "fp8" else "unquantized weights"
        done.caveats.add(Caveat.QUANTIZATION)
        done.notes.append(f"its quantization_config was not followed; this run has {used}")
    return done


def _draw_weights(network: Any, device: str) -> None:
    drawn: dict[nn.Parameter, nn.Parameter] = {}  # so that tied weights stay tied
    for module in network.modules():
        for name, blank in list(module.named_parameters(recurse=False)):
            if blank.is_meta and blank not in drawn:
                values = torch.empty(blank.shape, dtype=blank.dtype, device=device)
                drawn[blank] = nn.Parameter(values.normal_(std=_WEIGHT_SPREAD))
            setattr(module, name, drawn.get(blank, blank))
