"""In a worker: one of the suite's models, with random weights."""

import copy
from typing import Any

import torch
import transformers
from torch import nn

from shapelog.collect.suites.builtin.steps import Stepper
from shapelog.collect.suites.llm import adapt, parallel
from shapelog.collect.suites.llm.configs import CONFIGS
from shapelog.collect.suites.llm.steps import Prefiller, UniformDecoder
from shapelog.collect.suites.protocol import ModelStep, Request

_DEFAULT_SEQ_LEN = 2048
_WEIGHT_DTYPES = {"bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp16": torch.float16}


def load_config(request: Request) -> Any:
    adapt.require_transformers_5("the llm suite")
    return transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[request.model]))


def build(request: Request, device: str) -> ModelStep:
    config = load_config(request)
    config.use_cache = request.mode in ("prefill", "decode")
    network = without_weights(config, _WEIGHT_DTYPES.get(request.dtype, torch.float32), device)
    network.train(request.mode == "train")
    caveats = {"config"} | parallel.shard(network, request)
    _draw_weights(network, device)
    batch_size, seq_len = request.batch_size or 1, request.seq_len or _DEFAULT_SEQ_LEN
    caveats |= adapt.choose_kernels(network, request, batch_size, seq_len)

    inputs = {"input_ids": torch.randint(config.vocab_size, (batch_size, seq_len), device=device)}
    workload = ModelStep(
        step=Prefiller(network, inputs),
        roots=None,  # it is built in the precision that was asked for
        is_warm=True,
        batch_size=batch_size,
        seq_len=seq_len,
        caveats=caveats,
    )
    if request.mode == "decode":
        decoder = UniformDecoder(network, inputs)
        workload.step, workload.prepare = decoder, decoder.fill_cache
    elif request.mode != "prefill":
        optimizer = None
        if request.mode == "train":
            inputs["labels"] = inputs["input_ids"]
            optimizer = _started_optimizer(network)
        workload.step = Stepper(network, [], inputs, lambda output: output.loss, optimizer)
    adapt.report_quantization(config, request, workload)
    return workload


def _started_optimizer(network: Any) -> torch.optim.Optimizer:
    """With its state made, which is all that a warm-up step would be for."""
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4, fused=True)
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def without_weights(config: Any, dtype: torch.dtype, device: str) -> Any:
    """Its buffers are real, but its parameters are on `meta`: only a rank's part need fit."""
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
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    network.tie_weights()
    return network


def _draw_weights(network: Any, device: str) -> None:
    drawn: dict[nn.Parameter, nn.Parameter] = {}  # so that tied weights stay tied
    for module in network.modules():
        for name, blank in list(module.named_parameters(recurse=False)):
            if blank not in drawn:
                values = torch.empty(blank.shape, dtype=blank.dtype, device=device)
                drawn[blank] = nn.Parameter(values.normal_(std=network.config.initializer_range))
            setattr(module, name, drawn[blank])
