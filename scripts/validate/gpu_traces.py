"""Hold the simulated H100 against profiler traces of a real one, such as TraceLens's.

    python -m scripts.validate.gpu_traces FOLDER

FOLDER holds h100-bert-small.json.gz, h100-vit.json.gz and h100-timesformer.json.gz. The same models
are recorded at the same sizes, with flash attention, which the traces' older torch chose. Calls are
compared by op, shapes and strides. Exits with 1 if a GEMM, convolution or attention call differs.
"""

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from scripts.common import SHAPELOG, calls_by_model, print_differences, shapelog
from shapelog.core.ops import family_of, traits
from shapelog.core.signature import Signature

TRACES = ("h100-bert-small", "h100-vit", "h100-timesformer")
HEAVY = ("gemm", "conv", "sdpa")


def run_model(name: str) -> None:
    """Under `shapelog record`: a first step to skip, and one to record."""
    import torch
    import transformers
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        if name == "h100-bert-small":
            sizes = {"num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 2048}
            model = transformers.BertForMaskedLM(transformers.BertConfig(hidden_size=512, **sizes))
            inputs = torch.randint(1000, (1, 141))
        elif name == "h100-vit":
            model, inputs = (
                transformers.ViTModel(transformers.ViTConfig()),
                torch.randn(4, 3, 224, 224),
            )
        else:
            config = transformers.TimesformerConfig(num_labels=400)
            model = transformers.TimesformerForVideoClassification(config)
            inputs = torch.randn(1, 128, 3, 224, 224)
    with torch.no_grad(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for _ in range(2):
            model.eval()(inputs)


def geometry(signature: Signature) -> tuple:
    """A trace gives a Python number as a tensor of no dimensions."""
    tensors = [tensor for tensor in signature.input_tensors if tensor.shape]
    return signature.op, *((tensor.shape, tensor.significant_strides) for tensor in tensors)


def kernel_calls(logs: Path) -> Counter:
    [calls] = calls_by_model(logs, geometry).values()
    working = (c for c in calls if family_of(c[0]) != "view" and c[0] not in traits.ALLOCATES_ONLY)
    return Counter({call: calls[call] for call in working})


def main(folder: str) -> int:
    totals: Counter = Counter()
    for name in TRACES:
        with tempfile.TemporaryDirectory() as scratch:
            real_logs, simulated_logs = Path(scratch, "real"), Path(scratch, "simulated")
            shapelog("import", Path(folder, f"{name}.json.gz"), "--logs", real_logs)
            window = "--step", "forward", "--skip", "1", "--steps", "1"
            record = "record", "--device", "sim:h100", "--logs", simulated_logs, *window
            subprocess.run([*SHAPELOG, *record, "--", __file__, "--run", name], check=True)
            real, simulated = kernel_calls(real_logs), kernel_calls(simulated_logs)
        print(f"{name}: {(real & simulated).total()} of {real.total()} real calls were simulated")
        print_differences({"real": real, "simulated": simulated})
        for side, calls in (
            ("real", real),
            ("alike", real & simulated),
            ("either", real | simulated),
        ):
            totals[side] += calls.total()
            totals[f"heavy {side}"] += sum(n for c, n in calls.items() if family_of(c[0]) in HEAVY)
    print(f"{totals['alike']} of {totals['real']} calls that launch a kernel agree")
    print(f"{totals['heavy alike']} of {totals['heavy either']} GEMMs, convolutions and attention")
    return int(totals["heavy alike"] < totals["heavy either"])


if __name__ == "__main__":
    if sys.argv[1] == "--run":
        run_model(sys.argv[2])
    else:
        sys.exit(main(sys.argv[1]))
