import inspect
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pandas as pd
import pytest
import torch
import typer
from helpers import SHAPELOG, is_running, products, saved, start_shapelog, wait_until

import shapelog
from shapelog.bench.replay.files import read_results
from shapelog.bench.replay.impls import Impl
from shapelog.bench.replay.outcomes import Measurement
from shapelog.bench.replay.results import results_of
from shapelog.bench.replay.settings import Settings
from shapelog.cli import app
from shapelog.query.ranking import choose
from shapelog.query.select import Selection, select
from shapelog.store.places import reference_folder

KERNELS = """
import ctypes, os, time, torch
from pathlib import Path

def slow(a, b):
    time.sleep(0.005)
    return a @ b

def helper():
    raise ValueError("no twos")

def troubled(a, b):
    print("rows:", len(a), end="")
    ctypes.CDLL(None).printf(b" and from C")
    if len(a) == 2:
        helper()
    if len(a) == 3:
        ctypes.string_at(0)
    if len(a) == 4:
        time.sleep(600)
    if len(a) == 5:
        return NotImplemented
    return a @ b + (len(a) == 6)

def waits(a, b):
    if len(a) == 2:
        Path("worker.pid").write_text(str(os.getpid()))
        time.sleep(600)
    return a @ b

def declines(a, b):
    return NotImplemented

def small_only(a, b):
    return a @ b if len(a) == 2 else NotImplemented

def watchful(x, other):
    assert x.dim() == 1 and x.abs().max() < 1e5  # so it has been multiplied at most once
    return x.unsqueeze_(other) if other == 0 else x.mul_(other)
"""


@pytest.fixture
def in_workers(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("mine.py").write_text(KERNELS)
    products("log.parquet", (2, 8, 8, 1), (16, 8, 8, 3))
    return lambda *flags: cli(
        "replay", "--logs", "log.parquet", "--device", "cpu", "--budget", 3, *flags
    )


@pytest.fixture
def replay(in_workers):
    return lambda *flags: in_workers("--in-process", "--budget", 0.5, *flags)


def test_one_implementation(replay):
    before = torch.get_num_threads(), torch.backends.cudnn.allow_tf32, torch.get_rng_state()
    found = replay("aten.mm", "--json", "--threads", 2, "--no-tf32", "--out", "results.parquet")
    assert [(row["count"], row["impl"], row["status"]) for row in found.rows] == [
        (3, "aten", "ok"),
        (1, "aten", "ok"),
    ]
    assert sum(row["share"] for row in found.rows) == pytest.approx(1)
    first = found.rows[0]
    assert first["tflops"] == pytest.approx(2 * 16 * 8 * 8 / first["median_us"] / 1e6)
    assert first["overhead_bound"] and "blocked_autorange" in first["timer"]
    assert "do not predict a GPU's" in found.err and found.status == 0
    frame = pd.read_parquet("results.parquet")
    assert set(first) < set(frame.columns) and len(frame.samples_us[0]) >= 3
    environment = read_results(Path("results.parquet")).environment
    assert (environment["threads"], environment["tf32_cudnn"], environment["torch"]) == (
        2,
        False,
        torch.__version__,
    )
    assert (torch.get_num_threads(), torch.backends.cudnn.allow_tf32) == before[:2]
    assert torch.equal(torch.get_rng_state(), before[2])


def test_a_regression_trips_the_gate_and_prints_a_command_that_replays_it(replay, cli):
    found = replay("mm", "--impl", "aten", "--impl", "mine.py:slow", "--fail-slower", 5)
    assert found.status == 1 and found.out.count("slower") == 2 and "overall" in found.out
    *table, command = found.out.splitlines()
    assert all(len(line) <= 80 for line in table if "shapelog replay" not in line)
    again = cli(*command.split()[1:], "--json")
    assert again.status == 0 and [row["verdict"] for row in again.rows] == [None, "slower"]


@pytest.mark.process
def test_a_kernel_that_raises_crashes_hangs_declines_or_is_wrong_spoils_one_row(in_workers):
    products("log.parquet", *((m, 8, 8, 1) for m in range(2, 8)))
    impls = "--impl", "aten", "--impl", "mine.py:troubled"
    found = in_workers("mm", *impls, "--timeout", 10, "--budget", 30, "--json")
    ours = {int(row["shape"][0]): row for row in found.rows if row["position"]}
    assert {m: (row["status"], (row["reason"] or "")[:8]) for m, row in ours.items()} == {
        2: ("failed", "ValueErr"),
        3: ("failed", "Crash: k"),
        4: ("failed", "Timeout:"),
        5: ("skipped", "it retur"),
        6: ("wrong", "output 0"),
        7: ("ok", ""),
    }
    assert [m for m, row in ours.items() if row["speedup"]] == [7] and found.status == 1
    assert {row["status"] for row in found.rows if not row["position"]} == {"ok"}
    assert [ours[m]["checked"] for m in range(2, 8)] == ["none"] * 4 + ["full"] * 2
    for m, line in {2: 10, 3: 18, 4: 20}.items():
        assert f'mine.py", line {line}' in ours[m]["traceback"]
        assert ours[m]["output"] == f"rows: {m} and from C"
    assert ours[7]["traceback"] is None


@pytest.mark.process
def test_the_table_shows_a_traceback_once_with_what_was_printed(in_workers):
    products("log.parquet", (2, 8, 8, 1), (2, 4, 4, 1))
    found = in_workers("mm", "--impl", "mine.py:troubled")
    assert "and alike on 1 more" in found.out and "rows: 2 and from C" in found.out
    traceback = found.out.split("Traceback (most recent call last):\n")[1:]
    assert len(traceback) == 1 and "mine.py" in traceback[0].splitlines()[0]
    assert "in helper" in traceback[0] and found.status == 1


def test_in_process_a_kernel_prints_to_stderr_and_fails_only_its_row(replay):
    found = replay("mm", "--impl", "mine.py:troubled", "--json")
    assert [row["status"] for row in found.rows] == ["ok", "failed"]
    assert "in helper" in found.rows[1]["traceback"]
    assert "rows: 2" in found.err and "and from C" in found.err


@pytest.mark.parametrize("gate", [["--fail-slower", 5], ["--min-coverage", 0], ["--check-only"]])
@pytest.mark.parametrize(
    "flags",
    [
        ["mm", "--impl", "mine.py:declines"],
        ["mm", "--impl", "torch:mm", "--budget", 0],
        ["conv", "--impl", "torch:mm"],
    ],
)
def test_a_gate_that_compared_nothing_fails(replay, flags, gate):
    found = replay("--impl", "aten", *flags, *gate)
    assert found.status == 1 and f"nothing was compared, so {gate[0]}" in found.err
    assert flags[0] == "conv" or "ed 0 of 2 signatures" in found.out


@pytest.mark.parametrize(("share", "status"), [(0.2, 0), (0.3, 1)])
def test_coverage_is_by_estimated_time(replay, share, status):
    """Both calls are mostly overhead, and the one that is compared makes one call in four."""
    found = replay("mm", "--impl", "aten", "--impl", "mine.py:small_only", "--min-coverage", share)
    assert found.status == status and "Timed 1 of 2 signatures" in found.out
    assert ("mine.py:small_only was compared on 2" in found.err) == bool(status)


@pytest.mark.parametrize(
    ("flags", "file"),
    [
        (["--impl", "mine.py:slow"], "mine.py"),
        (["--impl", "mine.py:slow"], "link.parquet"),
        (["--impl", "sdpa:mine.py:slow"], "mine.py"),
        (["--impl", "mine:slow"], "mine.py"),
        (["--import", "mine"], "mine.py"),
        (["--import", "mine.py"], "mine.py"),
        (["--impl", "mine.cpp:f"], "mine.cpp"),
        (["--impl", "outer.py:mm"], "inner_of_outer.py"),
        ([], "log.parquet"),
    ],
)
def test_out_refuses_what_the_command_reads(replay, flags, file):
    Path("link.parquet").symlink_to("mine.py")
    Path("mine.cpp").write_text("// never built")
    Path("outer.py").write_text("from inner_of_outer import mm")
    Path("inner_of_outer.py").write_text("from torch import mm")
    before = Path(file).read_bytes()
    replay("mm", *flags, "--out", file).refused(file, "would be lost")
    assert Path(file).read_bytes() == before


def test_a_simulated_process_reports_no_time(replay, monkeypatch):
    monkeypatch.setenv("SHAPELOG_SIMULATED", "1")
    rows = replay("mm", "--json").rows
    assert {(row["status"], row["median_us"]) for row in rows} == {("skipped", None)}
    assert "simulated" in rows[0]["reason"]
    assert replay("mm", "--check-only", "--impl", "torch:mm").status == 0


def test_in_place_ops_always_see_their_recorded_inputs(replay):
    saved("log.parquet", lambda: torch.empty(9).mul_(1000).unsqueeze_(0))
    for impls in (["--impl", "aten"], []):
        found = replay("mul_,unsqueeze_", *impls, "--impl", "mine.py:watchful", "--json")
        assert {row["status"] for row in found.rows} == {"ok"}, found.rows


def test_what_does_not_fit_the_budget_is_left_out_by_its_estimate(replay):
    with torch.device("meta"):
        products("log.parquet", (2**14, 2**14, 2**14, 1), (8, 8, 8, 1))
    found = replay("mm", "--json")
    assert [row["status"] for row in found.rows] == ["skipped", "ok"] and found.status == 0
    assert "left out 1 signature for time" in found.err and "--budget" in found.err


def test_gpu_attention_replays_on_a_cpu_and_on_named_backends(cli):
    ops = "_scaled_dot_product_flash_attention,_scaled_dot_product_flash_attention_backward"
    flags = "--models", "timm_vision_transformer", "--mode", "train", "--dtype", "fp32"
    here = "--device", "cpu", "--in-process", "--json"
    found = cli("replay", ops, *flags, *here, "--budget", 120)
    assert [row["reason"] for row in found.rows] == [
        "through scaled_dot_product_attention on cpu"
    ] * 2
    q = torch.ones(1, 2, 64, 16)
    log = saved(
        "log.parquet", lambda: torch.nn.functional.scaled_dot_product_attention(q, q + 1, q + 2)
    )
    impls = [word for name in ("flash", "math", "cudnn") for word in ("--impl", f"sdpa:{name}")]
    flash, math, cudnn = cli("replay", "sdpa", "--logs", log, *impls, *here, "--budget", 1).rows
    assert (flash["status"], math["status"], cudnn["status"]) == ("ok", "ok", "skipped")
    assert (flash["checked"], math["checked"]) == ("none", "partial") and math["verdict"]
    assert "cudnn on cpu" in cudnn["reason"]


@pytest.mark.process
def test_another_interpreter_needs_only_torch(in_workers):
    """It has our torch, but none of shapelog's other dependencies, and it can be made wrong."""
    venv.create("other env", symlinks=True)
    [site] = Path("other env").glob("lib/*/site-packages")
    hidden = ["pyarrow", "pandas", "numpy", "typer", "tqdm", "cloudpickle", "plotly", "pynvml"]
    lines = [
        str(Path(torch.__file__).parents[1]),
        f"import sys; sys.modules.update(dict.fromkeys({hidden}))",
    ]
    (site / "torch_only.pth").write_text("\n".join(lines))
    found = in_workers("mm", "--impl", "aten", "--impl", "python:other env/bin/python", "--json")
    assert [row["status"] for row in found.rows] == ["ok"] * 4 and found.rows[1]["verdict"]
    Path("broken.py").write_text(
        "import sys, torch\n"
        "library = torch.library.Library('aten', 'IMPL')\n"
        "if 'other env' in sys.prefix:\n"
        "    library.impl('mm', lambda a, b: a.new_zeros(len(a), 8), 'CPU')\n"
    )
    impls = "--impl", "aten", "--impl", "python:other env/bin/python"
    found = in_workers("mm", *impls, "--import", "broken.py", "--json")
    assert [row["status"] for row in found.rows] == ["ok", "wrong"] * 2


@pytest.mark.process
def test_a_hang_in_the_other_interpreter_is_a_failure(in_workers):
    Path("python").write_text(f'#!/bin/sh\nOTHER=1 exec "{sys.executable}" "$@"\n')
    Path("python").chmod(0o755)
    Path("hang.py").write_text(
        "import os, time, torch\n"
        "library = torch.library.Library('aten', 'IMPL')\n"
        "if 'OTHER' in os.environ:\n"
        "    library.impl('mm', lambda a, b: time.sleep(600), 'CPU')\n"
    )
    impls = "--impl", "aten", "--impl", "python:./python", "--import", "hang.py"
    found = in_workers("mm", "--top", 1, *impls, "--timeout", 6, "--json")
    assert ([row["status"] for row in found.rows], found.status) == (["ok", "failed"], 1)


@pytest.mark.process
def test_flags_win_over_what_a_kernels_module_sets(in_workers):
    Path("flags.py").write_text(
        "import torch\n"
        "torch.set_num_threads(2)\n"
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'\n"
        "def mm(a, b):\n"
        "    assert torch.get_num_threads() == 1\n"
        "    return a @ b\n"
    )
    found = in_workers(
        "mm", "--impl", "flags.py:mm", "--timeout", "inf", "--out", "results.parquet"
    )
    assert found.status == 0 and read_results(Path("results.parquet")).environment["tf32_matmul"]


@pytest.mark.parametrize(("kind", "verdict"), [("user", "same"), ("aten", "faster")])
def test_a_cheaper_way_to_call_the_same_kernel_is_not_faster(kind, verdict):
    [call] = select(Path(products("log.parquet", (2, 2, 2, 1))), Selection()).call_stats()
    impls = Impl("aten", "aten"), Impl("other", kind)
    found = [Measurement(samples_us=[time] * 50) for time in (4.0, 3.2)]
    assert (
        results_of(call, call.signature, impls, found, 1, Settings(device="cpu"))[1].verdict
        == verdict
    )


@pytest.mark.process
def test_compile_time_is_kept_apart(in_workers, lasting_compile_cache):
    _, compiled = in_workers("mm", "--top", 1, "--impl", "aten", "--impl", "compile", "--json").rows
    assert (
        compiled["status"] == "ok"
        and compiled["compile_seconds"] * 1e6 > 100 * compiled["median_us"]
    )
    assert not (lasting_compile_cache / "fxgraph").exists()


@pytest.mark.process
@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_replay_keeps_its_results_and_leaves_no_worker(replay, blow):
    flags = (
        "mm",
        "--logs",
        "log.parquet",
        "--impl",
        "mine.py:waits",
        "--out",
        "results.parquet",
        "--device",
        "cpu",
    )
    process = start_shapelog("replay", *flags)
    wait_until(lambda: Path("worker.pid").exists() and Path("worker.pid").read_text())
    process.send_signal(blow)
    table = process.communicate(timeout=120)[0]
    assert (process.returncode, "16x8x8" in table) == (
        (130, True) if blow == signal.SIGINT else (-blow, False)
    )
    assert list(pd.read_parquet("results.parquet").status) == ["ok", "skipped"]
    wait_until(lambda: not is_running(int(Path("worker.pid").read_text())), 20)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["aten.mn"], ["aten.mm"]),
        (["mm", "--impl", "atem"], ["aten"]),
        (["mm", "--impl", "sdpa:flush"], ["flash"]),
        (["mm", "--impl", "mine.py:slo"], ["slow"]),
        (["mm", "--impl", "absent.py:f"], ["absent.py"]),
        (["mm", "--impl", "python:absent"], ["absent"]),
        (["mm", "--impl", "python:/bin/false"], ["--in-process"]),
        (["mm", "--impl", "absent.cpp:f"], ["absent.cpp"]),
        (["mm", "--min-coverage", "0.5"], ["--impl"]),
        (["mm", "--min-coverage", "95"], ["--min-coverage"]),
        (["mm", "--budget", "nan"], ["--budget"]),
        (["mm", "--check-only"], ["--impl"]),
        (["mm", "--check-only", "--impl", "torch:mm", "--fail-slower", "5"], ["needs times"]),
        (["mm", "--timer", "graf"], ["graph"]),
        (["mm", "--timer", "graph"], ["GPU"]),
        (["mm", "--device", "sim"], ["runs no kernels"]),
        (["mm", "--dtype", "int8"], ["bf16"]),
        (["mm", "--cover", "95"], ["0.95"]),
        (["mm", "--fail-slower", "5"], ["--impl"]),
    ],
)
def test_bad_flags(replay, flags, words):
    replay(*flags).refused(*words)


@pytest.mark.process
@pytest.mark.parametrize(
    ("impl", "words"), [("python:/bin/false", "with torch"), ("mine.py:slo", "slow")]
)
def test_a_worker_that_cannot_start(in_workers, impl, words):
    in_workers("mm", "--impl", impl).refused(words)


def test_instructions_say_what_to_install(replay, monkeypatch):
    monkeypatch.setenv("PATH", "")
    replay("mm", "--instructions").refused("valgrind")


@pytest.mark.process
@pytest.mark.slow
def test_instructions_for_real(in_workers):
    [row] = in_workers("mm", "--top", 1, "--instructions", "--json").rows
    assert 1000 < row["instructions"] < 1e6


@pytest.mark.process
def test_from_python(replay):
    offset = 1
    frame = shapelog.benchmark(
        "aten.mm",
        torch.matmul,
        lambda a, b: a @ b + offset,
        logs="log.parquet",
        top=1,
        budget=1,
        device="cpu",
    )
    assert list(zip(frame.impl, frame.status, strict=True)) == [
        ("aten", "ok"),
        ("matmul", "ok"),
        ("<lambda>", "wrong"),
    ]
    assert frame.speedup.notna().tolist() == [False, True, False] and frame.attrs["threads"] == 1


def test_from_python_in_process_with_gates_and_a_file(replay):
    seen = []

    def small_only(a, b):
        seen.append(len(a))
        return a @ b if len(a) == 2 else NotImplemented

    settings = {"in_process": True, "check_only": True, "min_coverage": 0.9, "device": "cpu"}
    frame = shapelog.benchmark(
        "mm", small_only, logs="log.parquet", where="k=8", out="results.parquet", **settings
    )
    assert set(seen) == {2, 16} and list(frame.status) == ["ok", "skipped", "ok", "ok"]
    [tripped] = frame.attrs["tripped_gates"]
    assert "`min_coverage` asks for 90" in tripped
    assert list(pd.read_parquet("results.parquet").checked) == ["none", "none", "none", "full"]
    with pytest.raises(shapelog.ShapeLogError, match="`threads` is 0"):
        shapelog.benchmark("mm", threads=0)


def test_benchmark_takes_and_explains_every_flag_of_replay():
    flags = {each.name for each in typer.main.get_command(app).commands["replay"].params}
    named = set(inspect.signature(shapelog.benchmark).parameters)
    filters = set(inspect.signature(Selection).parameters)
    assert flags - named - filters == {"impl", "json", "markdown"}
    assert [name for name in named if f"{name}:" not in shapelog.benchmark.__doc__] == []


def test_benchmark_takes_lists_as_filters_and_refuses_unknown_ones(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    where = {"logs": "reference", "models": ["lennard_jones"], "mode": ["train", "eval"]}
    how = {"device": "cpu", "top": 1, "check_only": True, "in_process": True}
    results = shapelog.benchmark("mm", torch.mm, out="~/results.parquet", **where, **how)
    assert list(results["status"]) == ["ok", "ok"] and (tmp_path / "results.parquet").exists()
    with pytest.raises(shapelog.ShapeLogError, match="filter"):
        shapelog.benchmark("mm", logs="reference", model="resnet18")


def test_cover_is_the_smallest_set_and_views_are_left_out():
    calls = select(reference_folder(), Selection(ops="gemm,t")).call_stats()
    everything, chosen = (choose(calls, "all", cover=cover).calls for cover in (None, 0.95))
    assert {call.family for call in everything} == {"gemm"}
    weights = [call.time_share for call in chosen]
    shares = [call.time_share for call in everything]
    assert sum(weights[:-1]) < 0.95 * sum(shares) <= sum(weights)
    assert min(weights) >= max(shares[len(chosen) :])
    assert len(choose(calls, "gemm,t").calls) == len(calls)


@pytest.mark.process
def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*SHAPELOG, "show"], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 141 and "Error" not in done.stderr
