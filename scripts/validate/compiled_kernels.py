"""On a CPU, where Inductor really runs: the kernels that shapelog logs, and the profiler's.

    python -m scripts.validate.compiled_kernels

Exits with 1 if their numbers differ for any of ten small models.
"""

import sys
from collections.abc import Iterator

import torch
import transformers
from torch import nn

from shapelog import ShapeLog

_TEXT = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}


def models() -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    rows, image = torch.randn(2, 8, 32), torch.randn(2, 4, 8, 8)
    yield "MLP", nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Softmax(2)), rows
    yield "encoder layer", nn.TransformerEncoderLayer(32, 2, 48), rows
    yield "ConvNet", nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2)), image
    yield "upsampler", nn.Sequential(nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2)), image
    for kind in ("llama", "gpt2", "bert", "gpt_neox", "distilbert", "phi"):
        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **_TEXT)
        yield kind, transformers.AutoModel.from_config(config), torch.randint(99, (2, 8))


def main() -> int:
    torch._inductor.config.cpp.enable_kernel_profile = True
    differing = 0
    for name, model, x in models():
        torch.compiler.reset()
        compiled = torch.compile(model.eval())
        with torch.no_grad():
            with ShapeLog() as log:
                compiled(x)
            compiled(x)
            with torch.profiler.profile() as profile:
                compiled(x)
        logged = sum(calls.total() for op, calls in log.logs.items() if "inductor.cpp_" in op)
        seen = sum("cpp_fused" in event.name for event in profile.events())
        print(f"{name}: {logged} logged, {seen} seen by the profiler", flush=True)
        differing += logged != seen or not seen
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
