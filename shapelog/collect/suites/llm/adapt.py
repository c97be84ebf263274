"""What the suite's models and `hf:` ones share: the choice of kernels, and what to say of it."""

from typing import Any

import transformers

from shapelog._util.errors import ShapeLogError
from shapelog.collect.suites.llm import attention, experts, fp8
from shapelog.collect.suites.protocol import ModelStep, Request


def has_transformers_5() -> bool:
    return int(transformers.__version__.partition(".")[0]) >= 5


def require_transformers_5(feature: str) -> None:
    if not has_transformers_5():
        raise ShapeLogError(
            f"{feature} needs transformers 5, but {transformers.__version__} is installed; "
            "use an environment with `pip install 'transformers>=5'`"
        )


def choose_kernels(network: Any, request: Request, batch_size: int, seq_len: int) -> set[str]:
    """Sets how attention, experts and linear layers run. Gives the caveats that follow."""
    caveats = set()
    if network.can_generate() and has_transformers_5():
        attention.use_window_kernel(network)
        caveats |= attention.caveats(network, request.mode)
        tokens = batch_size if request.mode == "decode" else batch_size * seq_len
        caveats |= experts.use_grouped_products(network, tokens)
    if request.dtype == "fp8":
        require_transformers_5("--dtype fp8")
        caveats |= fp8.convert(network)
    return caveats


def report_quantization(config: Any, request: Request, workload: ModelStep) -> None:
    """A checkpoint's own format needs its own kernels, so a run only says what it left out."""
    settings = getattr(config, "quantization_config", None)
    settings = settings or getattr(config.get_text_config(), "quantization_config", None)
    if not settings:
        return
    asked = settings.get("quant_method") or "quantized"
    asked = f"{asked} weights"
    if blocks := settings.get("weight_block_size"):
        asked += f" with a scale for each {'x'.join(map(str, blocks))} block"
    used = "fp8 with a scale for each row" if request.dtype == "fp8" else "unquantized weights"
    workload.caveats.add("quantization")
    workload.notes.append(f"its quantization_config asks for {asked}; this run has {used}")
