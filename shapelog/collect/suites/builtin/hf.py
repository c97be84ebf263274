"""transformers models, from a config alone."""

import contextlib
import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from shapelog._util.trees import leaves
from shapelog.collect.suites import precision
from shapelog.collect.suites.builtin import diffusion
from shapelog.collect.suites.builtin.hf_configs import load_config
from shapelog.collect.suites.builtin.steps import Stepper
from shapelog.collect.suites.builtin.table import Model
from shapelog.collect.suites.llm import adapt, images
from shapelog.collect.suites.llm.steps import Decoder, Prefiller, can_skip_logits
from shapelog.collect.suites.protocol import ModelStep, Request, Skip

_HEADS = ("CausalLM", "Seq2SeqLM", "MaskedLM", "ImageClassification", "AudioClassification")
_GENERATING = ("prefill", "decode")
_LANGUAGE_HEADS = ("LMHeadModel", "LM", "ForConditionalGeneration")


def _instantiate(model: Model, config: Any, request: Request) -> torch.nn.Module:
    options = {"trust_remote_code": request.trust_remote_code}
    if model.config is not None:
        return getattr(transformers, model.source).from_config(config)
    named = getattr(transformers, (config.architectures or ["none"])[0], None)
    if named is not None and (request.mode not in _GENERATING or named.can_generate()):
        return named(config)
    heads = ("Seq2SeqLM",) if getattr(config, "is_encoder_decoder", False) else _HEADS
    for head in ("ImageTextToText", *heads):
        with contextlib.suppress(ValueError):  # this kind of model has no such head
            return getattr(transformers, f"AutoModelFor{head}").from_config(config, **options)
    return transformers.AutoModel.from_config(config, **options)


def check(model: Model, request: Request, folder: Path) -> None:
    config, _ = load_config(model, request, folder)
    if not isinstance(config, dict):
        adapt.check(config, request)


def build(model: Model, request: Request, batch_size: int, device: str, folder: Path) -> ModelStep:
    config, stood_in = load_config(model, request, folder)
    if isinstance(config, dict):
        return diffusion.build(config, request, device)
    is_quantized = adapt.recipe_of(config, request) is not None
    with adapt.without_weights(device) if is_quantized else torch.device(device):
        network: Any = _instantiate(model, config, request).float()
    sees = images.takes_images(network)
    # A later cast would undo the quantizing, and images are tried out before it.
    if is_cast := is_quantized or request.dtype == "fp8" or (sees and request.dtype != "amp"):
        network.tie_weights()
        precision.cast(network, adapt.weight_dtype(request))
    training, generating = request.mode == "train", request.mode in _GENERATING
    network.train(training)
    text_config = config.get_text_config()
    text_config.use_cache = config.use_cache = generating
    seq_len = None
    if sees or "input_ids" in leaves(str, network.main_input_name):
        seq_len = _sequence_length(model, request, text_config)
    if generating and (seq_len is None or not network.can_generate()):
        raise Skip(f"has no {request.mode} mode: it does not generate text from text")

    done = adapt.adapt(network, request, device)
    with torch.device(device):
        inputs = _inputs(network, batch_size, seq_len, training and not request.summed_loss)
    if is_cast:
        precision.cast(inputs, adapt.weight_dtype(request))
    # After its prompt, a decoder needs the image only if its layers attend to it.
    if sees and (request.mode != "decode" or not images.needs_only_tokens(network)):
        inputs = images.with_images(network, inputs, done.notes)
        seq_len = inputs["input_ids"].size(1)

    step: Any = Prefiller(network, inputs)
    if request.mode == "decode":
        step = Decoder(network, inputs)
    elif not generating:
        algorithm: Any = torch.optim.SGD if model.optimizer == "sgd" else torch.optim.Adam
        optimizer = algorithm(network.parameters(), lr=1e-3) if training else None
        step = Stepper(network, [], inputs, _sum if request.summed_loss else _loss, optimizer)
    if request.mode == "prefill" and not can_skip_logits(network):
        done.notes.append("it takes no logits_to_keep, so every token's logits are computed")
    workload = ModelStep(
        step=step,
        roots=None if is_cast else step,
        batch_size=batch_size,
        seq_len=seq_len,
        precision=done.precision,
        caveats=done.caveats | ({"config"} if stood_in else set()),
        notes=done.notes,
    )
    if request.mode == "decode":
        workload.prepare = step.fill_cache
    return workload


def _sequence_length(model: Model, request: Request, config: Any) -> int:
    assert model.seq_lens is not None
    positions = getattr(config, "max_position_embeddings", None)
    # Rotary positions go on for ever; a learned table ends, and a real run would crash there.
    rotary = any(hasattr(config, name) for name in ("rope_theta", "rope_parameters", "rotary_dim"))
    limit = None
    if positions and positions > 0 and not rotary:
        limit = positions - 1 if request.mode == "decode" else positions
    if request.seq_len is None:
        train_len, eval_len = model.seq_lens
        default = eval_len if request.mode == "eval" else train_len
        return min(default, limit or default)
    if limit is not None and request.seq_len > limit:
        raise Skip(f"has positions for {limit} tokens; lower --seq-len")
    return request.seq_len


def _inputs(network: Any, batch: int, seq_len: int | None, training: bool) -> dict[str, Any]:
    config, accepted = network.config, inspect.signature(network.forward).parameters
    main, inputs = leaves(str, network.main_input_name)[0], {}
    text_config = config.get_text_config()

    def tokens(length: int) -> torch.Tensor:
        return torch.randint(text_config.vocab_size, (batch, length))

    if seq_len is not None:
        inputs["input_ids"] = tokens(seq_len)
    predicts_tokens = type(network).__name__.endswith(_LANGUAGE_HEADS)
    wants_image = main == "pixel_values" or ("pixel_values" in accepted and not predicts_tokens)
    if wants_image and not images.takes_images(network):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else tuple(size)
        inputs["pixel_values"] = torch.randn(batch, getattr(vision, "num_channels", 3), *sides)
    elif main == "input_features":
        inputs[main] = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    elif main == "input_values":
        inputs[main] = torch.randn(batch, 160_000)  # ten seconds at 16 kHz
    elif seq_len is None:
        raise Skip(f"takes {main}, which shapelog cannot make up; use `shapelog record`")

    target_len = seq_len or 128
    if training and predicts_tokens:
        inputs["labels"] = tokens(target_len)
    elif "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = inputs["input_ids"] if seq_len else tokens(target_len)
    if training and type(network).__name__.endswith(
        ("ImageClassification", "SequenceClassification")
    ):
        inputs["labels"] = torch.randint(config.num_labels, (batch,))
    return inputs


def _loss(output: Any) -> torch.Tensor:
    """The model's own loss if it has one, and otherwise the mean of its first output."""
    loss = getattr(output, "loss", None)
    return output[0].float().mean() if loss is None else loss


def _sum(output: Any) -> torch.Tensor:
    return output[0].sum()
