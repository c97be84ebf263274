"""The share of a default replay that goes on checking. The target is at most a quarter.

    python -m scripts.bench.checking [--only TEXT] [--in-process]

Each replay has the default budget, and compares the recorded op with another way to compute it.
The results differ in their last bits, as a real kernel's do, so they take the whole comparison.
"""

import argparse
import time

import torch
import torch.nn.functional as F

from shapelog.bench.replay.impls import ATEN, parse_impl
from shapelog.bench.replay.outcomes import Status
from shapelog.bench.replay.plan import Replay
from shapelog.bench.replay.settings import Settings
from shapelog.query.select import Selection, select
from shapelog.store.places import reference_folder


def mm(a, b):
    half = a.size(1) // 2
    return torch.addmm(a[:, :half] @ b[:half], a[:, half:], b[half:])


def convolution(x, weight, *rest):
    return torch.convolution(x.contiguous(memory_format=torch.channels_last), weight, *rest)


def attention(query, key, value, **options):
    return F.scaled_dot_product_attention(query * 3, key / 3, value, **options)


def layer_norm(x, shape, weight, bias, eps):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    return (x - mean) * rstd * weight + bias, mean, rstd


def softmax(x, dim, half_to_float):
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def add(a, b, alpha=1):
    return a + b if alpha == 1 else a + alpha * b


REPLAYS = {
    "aten.mm": ("hf_Bert,resnet50", f"{__file__}:mm"),
    "aten.convolution": ("resnet18", f"{__file__}:convolution"),
    "sdpa": ("hf_Bert", f"sdpa:{__file__}:attention"),
    "aten.native_layer_norm": ("hf_Bert,hf_Albert", f"{__file__}:layer_norm"),
    "aten._softmax": ("BERT_pytorch", f"{__file__}:softmax"),
    "aten.add": ("hf_Bert,resnet50", f"{__file__}:add"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Run only replays with this in their OPS.")
    parser.add_argument("--in-process", action="store_true", help="Leave out starting a worker.")
    args = parser.parse_args()
    settings = Settings(device="cpu", dtype="fp32", in_process=args.in_process)
    checking = total = 0.0
    for ops, (models, kernel) in REPLAYS.items():
        if args.only not in ops:
            continue
        calls = select(reference_folder(), Selection(ops=ops, models=models)).call_stats()
        replay = Replay(calls, [ATEN, parse_impl(kernel)], settings)
        start = time.monotonic()
        rows = [batch[1] for batch in replay.results()]
        seconds = time.monotonic() - start
        timed = sum(row.status is Status.OK for row in rows)
        share = replay.checking_seconds / seconds
        print(f"{ops:24}{timed:3} of {len(rows):3} timed in {seconds:5.1f} s; checking {share:.0%}")
        checking, total = checking + replay.checking_seconds, total + seconds
    print(f"Checking took {checking / total:.0%} of {total:.0f} s.")


if __name__ == "__main__":
    main()
