"""In a worker: one of the suite's language models, with random weights."""

import copy
from typing import Any

import torch
import transformers

from shapelog.collect.suites.builtin.steps import Stepper
from shapelog.collect.suites.llm import adapt, experts, images
from shapelog.collect.suites.llm.configs import CONFIGS
from shapelog.collect.suites.llm.steps import Decoder, Prefiller, UniformDecoder
from shapelog.collect.suites.llm.versions import require_transformers_5
from shapelog.collect.suites.protocol import ModelStep, Request
from shapelog.core.caveats import Caveat

_DEFAULT_SEQ_LEN = 2048


def load_config(request: Request) -> Any:
    require_transformers_5("the llm suite")
    return transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[request.model]))


def blank_network(config: Any, dtype: torch.dtype, device: str) -> Any:
    """With its parameters on `meta`."""
    head = "ImageTextToText" if hasattr(config, "vision_config") else "CausalLM"
    with adapt.without_weights(device):
        network = getattr(transformers, f"AutoModelFor{head}").from_config(config, dtype=dtype)
    network.tie_weights()
    return network


def build(request: Request, device: str) -> ModelStep:
    config = load_config(request)
    config.get_text_config().use_cache = request.mode in ("prefill", "decode")
    network = blank_network(config, adapt.weight_dtype(request), device)
    network.train(request.mode == "train")
    done = adapt.adapt(network, request, device)
    batch_size, seq_len = request.batch_size or 1, request.seq_len or _DEFAULT_SEQ_LEN
    vocabulary, sees = config.get_text_config().vocab_size, images.takes_images(network)
    inputs = {"input_ids": torch.randint(vocabulary, (batch_size, seq_len), device=device)}
    if sees and request.mode != "decode":
        inputs = images.with_images(network, inputs, done.notes)
    seq_len = inputs["input_ids"].size(1)
    experts.draw_ahead(network, batch_size * (1 if request.mode == "decode" else seq_len))
    workload = ModelStep(
        step=Prefiller(network, inputs),
        roots=None,  # it is built in the precision that was asked for
        is_warm=True,
        batch_size=batch_size,
        seq_len=seq_len,
        caveats={Caveat.CONFIG, *done.caveats},
        notes=done.notes,
        precision=done.precision,
    )
    if request.mode == "decode":
        decoder = (Decoder if sees else UniformDecoder)(network, inputs)
        workload.step, workload.prepare = decoder, decoder.fill_cache
    elif request.mode != "prefill":
        optimizer = None
        if request.mode == "train":
            inputs["labels"] = inputs["input_ids"]
            optimizer = _started_optimizer(network)
        workload.step = Stepper(network, [], inputs, lambda output: output.loss, optimizer)
    return workload


def _started_optimizer(network: Any) -> torch.optim.Optimizer:
    """With its state made, which is all that a warm-up step would be for."""
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4, fused=True)
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer
