"""Profiler traces: those of a GPU are made up here, and those of a CPU are recorded."""

import io
import itertools
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import recorded, train_step
from torch.profiler import profile

from shapelog.interop import lenient_json
from shapelog.interop.events import dtype_of
from shapelog.interop.importing import read_foreign
from shapelog.store.read import read_rows

LOGS = Path("logs/local")
CARDS = [{"id": 0, "name": "NVIDIA T400"}, {"id": 1, "name": "NVIDIA H200"}]


def op(name, *inside, shapes=(), category="cpu_op", **args):
    if shapes:
        args = {"Input type": ["c10::Half"] * len(shapes), "Input Dims": shapes, **args}
    return {"cat": category, "name": name, "args": args, "inside": inside}


def mm(*inside, m=6, **args):
    return op("aten::mm", *inside, shapes=[[m, 10], [10, 3]], **args)


def launch(*kernels, by="cudaLaunchKernel"):
    """Each kernel is its name, its time and perhaps its category."""
    return {"cat": "cuda_runtime", "name": by, "args": {}, "inside": (), "kernels": kernels}


def events_of(*nodes):
    clock, events = itertools.count(1), []

    def add(node):
        start = next(clock)
        for inner in node["inside"]:
            add(inner)
        args = {**node["args"], "correlation": start}
        span = {"ph": "X", "pid": 50, "tid": 50, "ts": start, "dur": next(clock) - start}
        events.append({**span, "cat": node["cat"], "name": node["name"], "args": args})
        for name, us, *category in node.get("kernels", ()):
            events.append(kernel(name, us, *category, correlation=start))

    for node in nodes:
        add(node)
    return events


def kernel(name, us, category="kernel", **args):
    span = {"ph": "X", "pid": 1, "tid": 7, "ts": 9000, "dur": us}
    return {**span, "cat": category, "name": name, "args": {"device": 1, **args}}


def write(events, path="trace.json"):
    Path(path).write_text(json.dumps({"deviceProperties": CARDS, "traceEvents": events}))
    return path


@pytest.fixture
def imported(cli):
    """Gives the import's report, and its rows by op."""

    def run(events):
        outcome = cli("import", write(events), "--json")
        assert outcome.status == 0, outcome.err
        rows = read_rows(LOGS).to_pylist()
        assert len({row["op"] for row in rows}) == len(rows)
        return outcome.rows[0], {row["op"]: row for row in rows}

    return run


def times(rows):
    return {name: (row["count"], row["measured_us"]) for name, row in rows.items()}


def profiled(function):
    with profile(record_shapes=True) as trace:
        function()
    trace.export_chrome_trace("profiled.json")
    return read_foreign(Path("profiled.json"))[1]


def the(entries, name):
    [entry] = [entry for entry in entries if entry.signature.op.startswith(f"aten.{name}.")]
    return entry


def test_a_call_keeps_its_mean_time_its_kernels_and_its_card(imported):
    first = mm(launch(("Memset", 1, "gpu_memset")), launch(("gemm_a", 9)))
    second = op("aten::matmul", mm(launch(("gemm_b", 20))), shapes=[[6, 10], [10, 3]])
    report, rows = imported(events_of(first, second, op("aten::t", shapes=[[3, 10]])))
    assert times(rows) == {"aten.mm.default": (2, 15), "aten.t.default": (1, 0)}
    product = rows["aten.mm.default"]
    assert product["kernels"] == ["Memset", "gemm_a", "gemm_b"]
    assert (product["output_shapes"], product["bytes"]) == ([[6, 3]], 2 * (60 + 30 + 18))
    assert product["gpu"] == report["gpu"] == "NVIDIA H200"
    assert (report["gpu_time_us"], report["logged_share"], report["missing_us"]) == (30, 1, {})
    assert "inferred" in product["caveats"] and "incomplete" not in product["caveats"]


def test_missing_time_is_reported_by_its_reason(imported):
    graph = launch(("attention", 30), ("gemm", 40), by="hipGraphLaunch")
    events = events_of(mm(launch(("gemm", 5))), graph, op("MyFunction", launch(("mine<8>", 15))))
    report, rows = imported([*events, kernel("early", 10, correlation=999)])
    assert report["missing_us"] == {"graph": 70, "outside_ops": 15, "unlinked": 10}
    assert report["logged_share"] == pytest.approx(0.05)
    [note] = report["notes"]
    assert "accounts for 5% of" in note and "70% ran in CUDA or HIP graphs" in note
    assert "incomplete" in rows["aten.mm.default"]["caveats"]


def test_a_kernel_without_a_usable_launch_is_placed_by_its_external_id(imported):
    events = events_of(mm(launch(("on_another_thread", 4)), **{"External id": 77}))
    for event in events:
        event["args"]["External id"] = 77
        if event["cat"] == "cuda_runtime":
            event["tid"] = 140_000_000
    _, rows = imported([*events, kernel("without_launch", 3, **{"External id": 77})])
    assert times(rows) == {"aten.mm.default": (1, 7)}


def test_a_launch_whose_kernel_was_not_seen_does_not_lower_the_mean(imported):
    captured = op("aten::relu", launch(), shapes=[[4]])
    _, rows = imported(events_of(mm(launch(("gemm", 8))), mm(launch()), captured))
    assert times(rows) == {"aten.mm.default": (2, 8), "aten.relu.default": (1, None)}
    assert "partly-timed" in rows["aten.mm.default"]["caveats"]


def test_triton_kernels_become_rows(imported):
    compiled = op("triton_poi_fused_0", launch(("triton_", 6)), shapes=[[5, 2]])
    named = op("scan", launch(("scan", 2)), shapes=[[7]], kernel_backend="triton")
    by_hand = launch(("_rope_kernel", 3), by="cuLaunchKernelEx")
    library = launch(("nvjet_tst_64x8", 50), by="cuLaunchKernelEx")
    region = op("triton_part", compiled, named, category="user_annotation")
    report, rows = imported(events_of(region, by_hand, by_hand, library))
    assert times(rows) == {
        "inductor.triton_poi_fused": (1, 6),
        "triton.scan": (1, 2),
        "triton._rope_kernel": (2, 3),
    }
    assert rows["inductor.triton_poi_fused"]["input_shapes"] == [[5, 2]]
    assert "kernel-only" in rows["triton._rope_kernel"]["caveats"]
    assert report["missing_us"] == {"outside_ops": 50}


def test_an_unknown_op_hides_no_call_and_no_kernel_counts_twice(imported):
    inner = op("acme::inner", mm(launch(("gemm", 9))), shapes=[[6, 10]])
    shell = op("acme::shell", inner, shapes=[[6, 10]])
    mixed = op("acme::moe", op("note", launch(("route", 4))), inner, shapes=[[6, 10]])
    leaf = op("acme::norm", op("aten::t", shapes=[[2, 2]]), launch(("norm", 2)), shapes=[[2, 2]])
    report, rows = imported(events_of(shell, mixed, leaf))
    assert times(rows) == {
        "aten.mm.default": (2, 9),
        "acme.moe.default": (1, 4),
        "acme.norm.default": (1, 2),
    }
    assert report["logged_share"] == 1


def test_without_times_an_unknown_op_is_opened_only_if_its_calls_compute(imported):
    shell = op("acme::shell", mm(), shapes=[[6, 10]])
    leaf = op("acme::norm", op("aten::zero_", shapes=[[2, 2]]), shapes=[[2, 2]])
    report, rows = imported(events_of(shell, leaf))
    assert times(rows) == {"aten.mm.default": (1, None), "acme.norm.default": (1, None)}
    assert (report["gpu"], report["logged_share"], report["notes"]) == (None, None, [])


@pytest.mark.parametrize("listed", ["", "GenericList"])
def test_an_old_trace_loses_no_op_and_gains_no_guess(imported, listed):
    def old(name, kinds, *shapes, inside=()):
        dims = [*shapes, *[[]] * (len(kinds) - len(shapes))]
        return op(name, *inside, launch((name, 5)), **{"Input type": kinds, "Input Dims": dims})

    kinds = ["float", "float", "", listed, listed, listed, "Scalar", listed, "Scalar"]
    transposes = [op("aten::t", shapes=[[2, 2]])]
    _, rows = imported(
        events_of(
            old("aten::convolution", kinds, [1, 3, 16, 16], [4, 3, 3, 3]),
            old("aten::thnn_conv2d_backward", ["float", listed], [2, 2], inside=transposes),
            old("aten::add", ["float", "float", "Scalar"], [8], [8]),
            old("aten::mean", ["float", listed, "Scalar", ""], [8, 2]),
        )
    )
    assert rows["aten.convolution.default"]["flops"] is None
    assert "schema" in rows["aten.thnn_conv2d_backward.default"]["caveats"]
    assert rows["aten.add.Tensor"]["bytes"] == 3 * 8 * 4
    assert {"arguments", "outputs"} <= set(rows["aten.mean.dim"]["caveats"])
    assert len(rows) == 4


@pytest.mark.parametrize(
    "name",
    [r"C:\users\me\train.py(3): f", "two\nlines", "a\ttab", 'eval("x")', "folder\\", r"\d+\u12"],
)
def test_names_that_the_profiler_did_not_escape(name):
    frame = f'{{"ph": "X", "cat": "python_function", "name": "{name}", "pid": 1, "tid": 1}}'
    events = json.dumps(events_of(mm(launch(('say "é" \\', 9)))))[1:-1]
    text = f'{{"traceEvents": [{frame}, {events}], "traceName": "D:\\logs\\x.json"}}'
    Path("trace.json").write_text(text)
    [entry] = read_foreign(Path("trace.json"))[1]
    assert (entry.measured_us, entry.kernels) == (9, ('say "é" \\',))


@pytest.mark.parametrize("window", range(1, 40, 3))
def test_a_trace_reads_the_same_wherever_its_window_ends(monkeypatch, window):
    monkeypatch.setattr(lenient_json, "_WINDOW", window)
    frame = '{"name": "C:\\new\\x "y"", "pid": 12.5}'
    text = (
        f' {{"first": 1234.5e1, "events": [{frame}, {{"name": "\\u00e9", "pid": 1}}, {frame} ] }} '
    )
    mended = {"name": 'C:\\new\\x "y"', "pid": 12.5}
    assert lenient_json.load(io.StringIO(text), {"events": list}, "events") == {
        "first": 12345,
        "events": [mended, {"name": "é", "pid": 1}, mended],
    }


@pytest.mark.parametrize("window", [8, 1000])
def test_json_that_cannot_be_mended_is_refused_by_its_line(cli, monkeypatch, window):
    monkeypatch.setattr(lenient_json, "_WINDOW", window)
    Path("trace.json").write_text('{"traceEvents": [\n{"ph": "X", "name": "a\nb"},\n{"ph": ,}]}')
    cli("import", "trace.json").refused("trace.json:4", "mend that line")


def test_a_foreach_optimizer_over_a_long_list_imports():
    weights = [torch.ones(3, requires_grad=True) for _ in range(40)]
    sum(weights).sum().backward()
    entries = profiled(torch.optim.Adam(weights, foreach=True).step)
    step = the(entries, "_foreach_addcdiv_")
    assert (step.phase, step.count) == ("optimizer", 1) and "arguments" in step.caveats
    assert step.signature.op == "aten._foreach_addcdiv_.ScalarList"


def test_every_argument_that_was_lost_has_its_caveat():
    x = torch.ones(40)

    def calls():
        x.split([1] * 40), torch.cat([x] * 40), F.gelu(x, approximate="tanh"), x.sum([])
        torch.div(x, x, rounding_mode="floor"), torch.bernoulli(x, generator=torch.Generator())

    entries = profiled(calls)
    for name in ("split_with_sizes", "cat", "gelu", "div", "bernoulli"):
        assert "arguments" in the(entries, name).caveats, name
    assert the(entries, "split_with_sizes").signature.arguments["split_sizes"] != ()
    assert the(entries, "sum").signature.arguments["dim"] == ()
    assert "arguments" not in the(entries, "sum").caveats


def test_a_list_takes_the_dtype_of_the_calls_that_made_its_tensors():
    x, other = torch.ones(4, 6, dtype=torch.bfloat16), torch.ones(5, dtype=torch.float64)

    def calls():
        torch.cat([-x, x * x])
        halves = [-x[:, 3:], x[:, :3]]
        other.exp()
        torch.cat(halves, 1)
        torch.cat([x.half(), x.half()])

    def cats(signatures):
        return {str(signature) for signature in signatures if signature.op == "aten.cat.default"}

    expected = cats(recorded(calls)["aten.cat.default"])
    assert cats(entry.signature for entry in profiled(calls)) == expected and len(expected) == 3


def test_inferred_outputs_are_those_that_the_calls_gave():
    def forms(signature):
        return [(tensor.shape, tensor.dtype, tensor.device) for tensor in signature.output_tensors]

    step = train_step("cnn")
    real = {signature.id: signature for calls in recorded(step).values() for signature in calls}
    both = [entry.signature for entry in profiled(step) if entry.signature.id in real]
    assert {"aten.convolution.default", "aten.mm.default"} <= {s.op for s in both}
    assert [(s.op, forms(s)) for s in both] == [(s.op, forms(real[s.id])) for s in both]


def test_outputs_that_depend_on_values_stay_unknown():
    entry = the(profiled(torch.ones(3).nonzero), "nonzero")
    assert entry.signature.outputs == () and "outputs" in entry.caveats


@pytest.mark.parametrize("marks_batches", [False, True])
def test_a_trace_knows_its_whole_steps(cli, marks_batches):
    weights = [torch.ones(n, 8, requires_grad=True) for n in (4, 8)]
    optimizers = [torch.optim.SGD([weight]) for weight in weights]
    schedule = torch.profiler.schedule(wait=0, warmup=0, active=99) if marks_batches else None
    with torch.profiler.profile(record_shapes=True, schedule=schedule) as profiler:
        for batch in range(6):
            (weights[0] @ weights[1]).sum().backward()
            for optimizer in optimizers if batch % 2 else ():
                optimizer.step()
            profiler.step()
    profiler.export_chrome_trace("trace.json")
    cli("import", "trace.json")
    assert cli("estimate", "--on", "h100", "--json").rows[0]["steps"] == 3


def test_fp4_tensors_are_read():
    assert dtype_of("c10::Float4_e2m1fn_x2") == "f4e2m1fnx2"
