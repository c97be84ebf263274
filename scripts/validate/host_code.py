"""Hold the simulator against torch's own CUDA code, run with launches that do nothing.

    python -m scripts.validate.host_code [logs] [opinfo] [--logs PATH] [--share 0.1] [--card h100]

`logs` makes each logged call again, and compares its outputs' shapes, strides, dtypes and devices
with the log's. `opinfo` runs the bf16 CUDA samples of PyTorch's OpInfo database, forward and
backward, with and without the simulator; their inputs are contiguous, transposed and channels-last.
Exits with 1 if a logged call differs, or more than 0.5% of the samples.
"""

import argparse
import contextlib
import random
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from shapelog._util.errors import first_line
from shapelog.collect.target import resolve_target, start_server
from shapelog.core.cards import CARDS
from shapelog.core.ops import family_of
from shapelog.core.signature import Opaque, Signature, Symbol, TensorSpec, Value, tensors_in
from shapelog.process.workers import Worker, WorkerFailure
from shapelog.process.workers.imports import user_imports
from shapelog.process.workers.pool import default_jobs, share_out
from shapelog.store.places import locate
from shapelog.store.read import read_rows

ALLOWED = 0.005
AGREES, UNJUDGED, DIFFERS = "agree", "cannot be judged", "differ"
Finding = tuple[str, str, str]  # the verdict, the op, and what was seen


def layouts(specs: Value) -> list[tuple]:
    """Strides address nothing in an empty tensor."""
    return [
        (spec.dtype, spec.shape, spec.significant_strides if spec.numel else None, spec.device)
        for spec in tensors_in(specs)
    ]


def judge_signatures(signatures: list[Signature]) -> list[Finding]:
    """In a worker."""
    import torch

    from shapelog.capture.recorder.describe import describe_outputs
    from shapelog.capture.simulator import host_code
    from shapelog.rebuild.resolve import CannotRebuild, resolve_dtype, resolve_op, resolve_symbol

    def build(value: Value) -> Any:
        match value:
            case TensorSpec(strides=None) | Opaque() if value != Opaque("Generator"):
                raise CannotRebuild("it takes a sparse tensor, or an object")
            case TensorSpec():
                offset = value.offset // value.itemsize
                options = {"dtype": resolve_dtype(value.dtype), "device": value.device}
                memory = torch.empty(offset + value.extent, **options)
                if memory.is_cpu and memory.numel() == 1:
                    memory.fill_(1)
                return memory.as_strided(value.shape, value.strides, offset)
            case tuple():
                return list(map(build, value))
            case Symbol():
                return resolve_symbol(value)
        return None if isinstance(value, Opaque) else value

    def judge(signature: Signature) -> tuple[str, str]:
        try:
            op = resolve_op(signature.op)
            if any(t.device == "cpu" and t.numel > 1 for t in signature.input_tensors):
                return UNJUDGED, "it reads a CPU tensor, whose values the log lacks"
            result = host_code.try_call(op, {name: build(v) for name, v in signature.inputs})
        except (CannotRebuild, host_code.CannotPlan) as error:
            return UNJUDGED, first_line(error.__cause__ or error, 60)
        except host_code.WouldRaise as refusal:
            return DIFFERS, f"{signature.id} is refused: {first_line(refusal.error, 120)}"
        found, logged = layouts(describe_outputs(result)), layouts(signature.outputs)
        if found != logged:
            return DIFFERS, f"{signature.id} gives {found}, and the log has {logged}"
        return AGREES, ""

    verdicts = ((signature.op, *judge(signature)) for signature in signatures)
    return [(verdict, op, detail) for op, verdict, detail in verdicts]


def arrangements() -> dict[str, Callable]:
    import torch

    def transposed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.mT.contiguous().mT if tensor.dim() >= 2 else tensor

    def channels_last(tensor: torch.Tensor) -> torch.Tensor:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        return tensor.contiguous(memory_format=formats.get(tensor.dim(), torch.contiguous_format))

    return {"contiguous": torch.Tensor.contiguous, "transposed": transposed, "last": channels_last}


def operators() -> list[Any]:
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if torch.bfloat16 in op.supported_dtypes("cuda")]


def count_operators() -> int:
    return len(operators())


def judge_operator(index: int) -> list[Finding]:
    """In a worker."""
    import torch

    from shapelog._torch import internals
    from shapelog._util.trees import leaves, map_leaves
    from shapelog.capture.recorder.describe import tensor_spec
    from shapelog.capture.simulator import host_code
    from shapelog.capture.simulator.session import simulation

    class PassThrough(internals.Mode):
        """A real GPU is recorded under a mode too, and autograd picks other ops under any mode."""

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    warnings.simplefilter("ignore")
    torch.autograd.set_multithreading_enabled(False)  # launches are allowed per thread
    operator = operators()[index]

    def run(inputs: tuple) -> list[tuple]:
        result = leaves(torch.Tensor, operator(inputs[0], *inputs[1], **inputs[2]))
        outputs = [tensor for tensor in result if tensor.requires_grad]
        wanted = [tensor for tensor in leaves(torch.Tensor, inputs) if tensor.requires_grad]
        if outputs and wanted:
            seeds = list(map(torch.ones_like, outputs))
            found = torch.autograd.grad(outputs, wanted, seeds, allow_unused=True)
            result += leaves(torch.Tensor, found)
        return layouts(tuple(map(tensor_spec, result)))

    def run_on_cuda(inputs: tuple) -> list[tuple]:
        for tensor in leaves(torch.Tensor, inputs):
            if tensor.is_cpu:
                simulator.settle(tensor)
        with host_code.planning(), PassThrough():
            return run(inputs)

    def outcome(function: Callable, inputs: tuple) -> list[tuple] | Exception:
        try:
            return function(inputs)
        except Exception as error:  # some samples are meant to raise
            return error

    def variants(sample: Any) -> Iterator[tuple]:
        seen = []
        for arrange in arrangements().values():

            def arranged(tensor: torch.Tensor, arrange: Callable = arrange) -> torch.Tensor:
                if tensor.layout != torch.strided:
                    return tensor
                return arrange(tensor.detach()).requires_grad_(tensor.requires_grad)

            inputs = map_leaves(torch.Tensor, arranged, (sample.input, sample.args, sample.kwargs))
            if (specs := list(map(tensor_spec, leaves(torch.Tensor, inputs)))) not in seen:
                seen.append(specs)
                yield inputs

    def judge(inputs: tuple) -> tuple[str, str]:
        simulated = outcome(run, inputs)
        with internals.without_modes():
            real = outcome(run_on_cuda, inputs)
        if isinstance(real, host_code.CannotPlan):
            return UNJUDGED, first_line(real.__cause__, 60)
        if simulated == real or (isinstance(real, Exception) and type(real) is type(simulated)):
            return AGREES, ""
        return DIFFERS, f"CUDA gives {real!r:.200}, and the simulator {simulated!r:.200}"

    with simulation(set().add) as simulator:
        gradients = torch.bfloat16 in operator.supported_backward_dtypes("cuda")
        samples = operator.sample_inputs("cuda", torch.bfloat16, requires_grad=gradients)
        verdicts = [judge(inputs) for sample in samples for inputs in variants(sample)]
    return [(verdict, operator.full_name, detail) for verdict, detail in verdicts]


@contextlib.contextmanager
def simulated_server(card: str, libraries: list[str]) -> Iterator[Any]:
    server, _ = start_server(resolve_target(f"sim:{card}"), libraries, {})
    with server:
        yield server


def in_worker(worker: Worker, function: Callable, *args: Any) -> Any:
    if worker.pid is None:
        worker.call(*user_imports([]))
    return worker.call(f"scripts.validate.host_code:{function.__name__}", *args, timeout=600)


def in_workers(server: Any, function: Callable, items: list) -> list[Finding]:
    def task(item: Any, worker: Worker) -> list[Finding]:
        try:
            return in_worker(worker, function, item)
        except WorkerFailure as failure:
            return [(DIFFERS, f"{item!r:.60}", str(failure))]

    batches = share_out(server, [{}] * default_jobs(), task, items)
    return [finding for _, batch in batches for finding in batch]


def check_logs(logs: str) -> list[Finding]:
    by_gpu = defaultdict(set)
    for row in read_rows(locate(logs), ["gpu", "op", "args"]).to_pylist():
        by_gpu[row["gpu"]].add((row["op"], row["args"]))
    findings = []
    for key, card in CARDS.items():
        parsed = {Signature.parse(*call) for call in sorted(by_gpu[card.name])}
        # A view runs no CUDA code, and may need more of its storage than the log describes.
        if signatures := [s for s in parsed if s.device == "cuda" and family_of(s.op) != "view"]:
            batches = [signatures[start : start + 500] for start in range(0, len(signatures), 500)]
            with simulated_server(key, []) as server:
                findings += in_workers(server, judge_signatures, batches)
    return findings


def check_opinfo(card: str, share: float) -> list[Finding]:
    with simulated_server(card, []) as server:
        with Worker(server) as worker:
            count = in_worker(worker, count_operators)
        chosen = random.Random(0).sample(range(count), round(share * count))
        return in_workers(server, judge_operator, chosen)


def report(findings: list[Finding], noun: str) -> float:
    """Prints every op that did not agree, and gives the share of the judged that differ."""
    examples = {(verdict, op): detail for verdict, op, detail in findings}
    counts = Counter((verdict, op) for verdict, op, _ in findings if verdict != AGREES)
    for (verdict, op), count in sorted(counts.items()):
        print(f"{count:6} {op} {verdict}: {examples[verdict, op]}")
    totals = Counter(verdict for verdict, _, _ in findings)
    listed = ", ".join(f"{totals[verdict]:,} {verdict}" for verdict in (AGREES, DIFFERS, UNJUDGED))
    print(f"{len(findings):,} {noun}: {listed}")
    return totals[DIFFERS] / (totals[AGREES] + totals[DIFFERS]) if totals[AGREES] else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="logs or opinfo; both by default")
    parser.add_argument("--logs", default="reference")
    parser.add_argument("--share", type=float, default=1, help="of OpInfo's operators")
    parser.add_argument("--card", choices=CARDS, default="h100", help="for OpInfo's samples")
    args = parser.parse_args()
    parts, failed = args.parts or ["logs", "opinfo"], False
    if "logs" in parts:
        failed |= report(check_logs(args.logs), "logged signatures") > 0
    if "opinfo" in parts:
        failed |= report(check_opinfo(args.card, args.share), "OpInfo samples") > ALLOWED
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
