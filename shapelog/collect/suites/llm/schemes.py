"""Reading a `quantization_config`: which layers it stores in which form."""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shapelog._util.errors import ShapeLogError

WHOLE = 0  # as the size of a block
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint stores one weight of [outputs, inputs]."""

    name: str  # fp8, int8, int4, nf4, mxfp4 or nvfp4
    block: tuple[int, int]  # the outputs and inputs that share a scale
    block_bytes: float  # of that scale, with its zero point
    quantizes_inputs: bool = False
    input_bytes: int = 0  # for each input, as GPTQ's order of them takes

    @property
    def bits(self) -> int:
        return int(self.name[-1])

    def scale_bytes(self, outputs: int, inputs: int) -> int:
        rows, columns = self.block[0] or outputs, self.block[1] or inputs
        blocks = -(-outputs // rows) * -(-inputs // columns)
        return round(blocks * self.block_bytes) + inputs * self.input_bytes


FP8_BY_ROW = Scheme("fp8", (1, WHOLE), 4, quantizes_inputs=True)
_FP8_BY_TENSOR = replace(FP8_BY_ROW, block=(WHOLE, WHOLE))
_INT8 = replace(FP8_BY_ROW, name="int8")
_MXFP4 = Scheme("mxfp4", (1, 32), 1)
_NVFP4 = Scheme("nvfp4", (1, 16), 1, quantizes_inputs=True)
_EXPERTS = "re:.*experts\\.\\d"
_IN_BLOCKS = "re:(?!.*(vis(ion|ual)|audio)).*\\.\\d+\\."  # of the language model
_NOT_THE_HEAD = "re:(?!.*lm_head)"
_SKIP_KEYS = (
    *("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules"),
    *("ignore", "exclude_modules"),
)
Rules = list[tuple[str, Scheme]]  # by a pattern of layers' names; the first that matches applies


@dataclass(frozen=True)
class Recipe:
    """What a checkpoint has quantized."""

    method: str
    rules: Rules
    skipped: Sequence[str] = ()
    has_quantized_cache: bool = False

    def scheme_of(self, *names: str) -> Scheme | None:
        """For a layer that checkpoints give any of these names."""
        if any(_matches(pattern, name) for pattern in self.skipped for name in names):
            return None
        found = (own for pattern, own in self.rules if any(_matches(pattern, n) for n in names))
        return next(found, None)


FP8_BLOCKS = Recipe("fp8", [("re:.*\\.\\d+\\.", FP8_BY_ROW)])


def _matches(pattern: str, name: str) -> bool:
    """Checkpoints and transformers nest the same layers under different prefixes."""
    bare, wanted = (re.sub(r"\b(language_)?model\.", "", text) for text in (name, pattern))
    if pattern.startswith("re:"):
        return any(re.match(pattern[3:], text) for text in (name, f"model.{bare}"))
    glob = wanted.removesuffix(".")
    return pattern == "Linear" or fnmatch.fnmatchcase(f".{bare}.", f"*.{glob}.*")


def _integers(bits: Any, group: int | None, zero_bits: int) -> Scheme:
    if bits not in (4, 8):
        raise ValueError(f"{bits}-bit weights")
    return Scheme(f"int{bits}", (1, max(group or WHOLE, WHOLE)), 2 + zero_bits / 8)


def _gptq(settings: Settings) -> Rules:
    bits = settings.get("bits", 4)
    scheme = replace(_integers(bits, settings.get("group_size", 128), bits), input_bytes=4)
    listed = [
        name for names in settings.get("modules_in_block_to_quantize") or () for name in names
    ]
    patterns = [*(listed or [_IN_BLOCKS]), *["lm_head"] * bool(settings.get("lm_head"))]
    return [(pattern, scheme) for pattern in patterns]


def _awq(settings: Settings) -> Rules:
    bits = settings.get("bits", settings.get("w_bit", 4))
    group = settings.get("group_size", settings.get("q_group_size", 128))
    return [(_IN_BLOCKS, _integers(bits, group, bits))]


def _bitsandbytes(settings: Settings) -> Rules:
    if not settings.get("load_in_4bit", settings.get("_load_in_4bit")):
        return [(_NOT_THE_HEAD, _INT8)]
    is_nested = settings.get("bnb_4bit_use_double_quant")  # then 256 scales share an fp32 one
    return [(_NOT_THE_HEAD, Scheme("nf4", (1, 64), 1 + 4 / 256 if is_nested else 4))]


def _fp8(settings: Settings) -> Rules:
    block: Any = tuple(settings.get("weight_block_size") or _FP8_BY_TENSOR.block)
    in_fp4 = [(_EXPERTS, _MXFP4)] * (settings.get("expert_dtype") == "fp4")
    return [*in_fp4, (_NOT_THE_HEAD, replace(FP8_BY_ROW, block=block))]


def _compressed_tensors(settings: Settings) -> Rules:
    groups = (settings.get("config_groups") or {}).values()
    rules = [
        (target, _compressed(group["weights"], bool(group.get("input_activations"))))
        for group in groups
        if group.get("weights")
        for target in group.get("targets") or ["Linear"]
    ]
    return sorted(rules, key=lambda rule: rule[0] == "Linear")  # a name outranks a class


def _compressed(weights: Settings, quantizes_inputs: bool) -> Scheme:
    bits, group = weights.get("num_bits", 8), weights.get("group_size")
    if weights.get("type", "int") == "int":
        scheme = _integers(bits, group, 0 if weights.get("symmetric", True) else bits)
    elif bits == 4:
        scheme = _MXFP4 if group == 32 else _NVFP4
    elif weights.get("strategy", "tensor") == "tensor":
        scheme = _FP8_BY_TENSOR
    else:
        block: Any = tuple(weights.get("block_structure") or (1, group or WHOLE))
        scheme = replace(FP8_BY_ROW, block=block, block_bytes=1 if group == 32 else 2)
    return replace(scheme, quantizes_inputs=quantizes_inputs)


def _modelopt(settings: Settings) -> Rules:
    schemes = {
        "FP8": _FP8_BY_TENSOR,
        "FP8_PER_CHANNEL_PER_TOKEN": FP8_BY_ROW,
        "FP8_PB_WO": replace(FP8_BY_ROW, block=(128, 128)),
        "NVFP4": _NVFP4,
        "MXFP4": _MXFP4,
    }
    layers = settings.get("quantized_layers") or {_NOT_THE_HEAD: settings}
    for layer in layers.values():
        if layer.get("quant_algo") not in schemes:
            raise ValueError(f"the algorithm {layer.get('quant_algo')}")
    return [(name, schemes[layer["quant_algo"]]) for name, layer in layers.items()]


_METHODS: dict[str, Callable[[Settings], Rules]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda _: [(_NOT_THE_HEAD, FP8_BY_ROW)],
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: [(_EXPERTS, _MXFP4)],
}


def read_recipe(settings: Settings, model: str) -> Recipe:
    """Raises `ShapeLogError` for what it does not know, so that no run has the wrong memory."""
    implied = "modelopt" if "quant_algo" in settings else None
    implied = "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & settings.keys() else implied
    method = str(settings.get("quant_method") or implied).lower().replace("ed_ten", "ed-ten")
    try:
        if method not in _METHODS:
            raise ValueError(f"a method other than {', '.join(_METHODS)}")
        rules = _METHODS[method](settings)
    except (ValueError, TypeError, AttributeError) as error:
        raise ShapeLogError(
            f"{model} is quantized by {method}, and shapelog cannot follow {error}; "
            "--unquantized runs it without that"
        ) from error
    skipped = [pattern for key in _SKIP_KEYS for pattern in settings.get(key) or ()]
    skipped += [f"re:{key[2:]}" for key in settings.get("dynamic") or () if key.startswith("-:")]
    cache = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    return Recipe(method, rules, skipped, bool(cache))
