"""`shapelog record`, on the scripts that people write and the ways in which they end."""

import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import SHAPELOG, start_shapelog

from shapelog.collect.record.command import Window, parse_script

process = pytest.mark.process
PRODUCTS = "import os, sys, time, torch\nx = torch.ones(3, 3)\nfor _ in range(5): x @ x\n"


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def rows(op, logs="logs/local"):
    return pd.read_parquet(logs).query("op == @op")


@pytest.fixture
def record(cli):
    return lambda *words: cli("record", "--device", "cpu", *words)


@process
def test_it_runs_unchanged_and_keeps_the_calls_of_a_script_that_raises(record):
    write("train.py", PRODUCTS + "print(__name__, sys.argv[1:])\nraise ValueError('late')")
    found = record("--", "train.py", "--device", "x")
    assert (found.status, found.out) == (1, "__main__ ['--device', 'x']\n")
    assert "train.py" in found.err and "shapelog/" not in found.err and "runpy" not in found.err
    [row] = rows("aten.mm.default").itertuples()
    assert (row.count, row.model, list(row.caveats)) == (5, "train", ["partial"])


@process
@pytest.mark.parametrize(
    ("ending", "flags"), [("os._exit(0)", []), ("time.sleep(600)", ["--timeout", 3])]
)
def test_a_sudden_end_leaves_a_partial_log(record, ending, flags):
    assert record(*flags, write("train.py", PRODUCTS + ending)).status == 1
    [row] = rows("aten.mm.default").itertuples()
    assert (row.count, list(row.caveats)) == (5, ["partial"])


STUBBORN = """
while True:
    try: print("waiting"); time.sleep(600)
    except KeyboardInterrupt: pass
"""


@process
@pytest.mark.parametrize(
    ("loop", "signals"),
    [
        ("print('waiting'); time.sleep(600)", [signal.SIGINT]),
        (STUBBORN, [signal.SIGINT, signal.SIGINT]),
        (STUBBORN, [signal.SIGTERM]),
    ],
    ids=["ctrl-c", "ctrl-c twice", "sigterm"],
)
def test_signals_leave_a_partial_log_and_no_traceback(loop, signals):
    running = start_shapelog("record", "--device", "cpu", write("train.py", PRODUCTS + loop))
    for number in signals:
        assert running.stdout.readline() == "waiting\n"
        running.send_signal(number)
    notes = running.communicate(timeout=120)[1]
    assert running.returncode == 128 + signals[0] and "Traceback" not in notes
    [row] = rows("aten.mm.default").itertuples()
    assert (row.count, list(row.caveats)) == (5, ["partial"])


@process
@pytest.mark.parametrize(
    ("call", "error"),
    [
        # The first call is valid, so the log must take the values of the one that failed.
        ("for i in 2, 99: torch.index_select(torch.ones(13, 7), 0, torch.tensor([i]))", "range"),
        ("torch.ones(13, 7) @ torch.ones(5, 2)", "cannot be multiplied"),
    ],
)
def test_the_call_that_raised_becomes_a_reproducer(cli, record, call, error):
    found = record(write("train.py", PRODUCTS + call))
    [failed] = [r for r in pd.read_parquet("logs/local").itertuples() if "failed" in r.caveats]
    assert "[13,7]" in found.err and f"export {failed.id}" in found.err
    assert cli("export", failed.id, "--format", "script", "--out", "repro.py").status == 0
    again = subprocess.run([sys.executable, "repro.py", "cpu"], capture_output=True, text=True)
    assert error in again.stderr


@process
def test_the_call_that_crashed_is_named_and_a_handled_error_is_not(record):
    crash = """
try: x @ torch.ones(4, 4)
except RuntimeError: pass
torch.library.define("mine::crash", "(Tensor x) -> Tensor")
torch.library.impl("mine::crash", "CPU", lambda x: os.abort())
torch.ops.mine.crash(torch.ones(13, 7))
"""
    found = record(write("train.py", PRODUCTS + crash))
    assert "mine.crash.default x:f32[13,7]" in found.err and "SIGABRT" in found.err
    assert list(rows("aten.mm.default")["count"]) == [5]
    assert list(rows("mine.crash.default").caveats.item()) == ["failed", "partial"]


@process
def test_runs_replace_only_their_own_source_and_say_so(cli, record):
    sized = "import os, sys, torch\nx = torch.ones(int(sys.argv[1]))\nx.neg()\n"
    write("a/train.py", sized + "assert not os.path.exists('stop')")
    write("b/train.py", sized + "1 / 0")
    record("a/train.py", 8), record("a/train.py", 64), record("b/train.py", 8)
    names = set(rows("aten.neg.default").run)
    assert len(names) == 3 and "user/train/cpu" in names
    assert "replaced the earlier run user/train/cpu/" in record("a/train.py", 64).err
    Path("stop").touch()
    assert "set this partial one aside" in record("a/train.py", 8).err
    kept = rows("aten.neg.default")
    assert set(kept.run) == names and not len(kept.set_index("run").caveats["user/train/cpu"])
    assert len(rows("aten.neg.default", next(Path("logs/local/_partial").iterdir()))) == 1
    assert sorted(row["status"] for row in cli("status", "--json").rows) == ["failed", "ok", "ok"]


ENDLESS = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    try:
        model(torch.ones(3, 4)).sum().backward()
        optimizer.step()
    except BaseException:
        pass
"""


@process
@pytest.mark.parametrize("step", ["optimizer", "forward"])
def test_a_window_of_steps_ends_an_endless_module(record, step):
    write("package/train.py", ENDLESS)
    flags = "--skip", 2, "--steps", 3, "--step", step, "--name", "mine"
    assert record(*flags, "--", "-m", "package.train").status == 0
    frame = pd.read_parquet("logs/local")
    assert set(frame.model) == {"mine"} and not frame.caveats.map(len).any()
    assert "aten.uniform_.default" not in set(frame.op)
    assert list(rows("aten.addmm.default")["count"]) == [3, 3]
    assert set(rows("aten.mm.default")["count"]) == {3}


@process
def test_a_script_without_steps_is_told_what_to_type(record):
    found = record("--skip", 1, "--steps", 1, write("infer.py", PRODUCTS))
    assert found.status == 1 and "--step forward" in found.err


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("torchrun --nnodes 2 --nproc-per-node=4 t.py --lr 1", "--world-size 8 -- t.py --lr 1`"),
        ("python -m torch.distributed.run --nproc_per_node 2 -m a.b", "--world-size 2 -- -m a.b`"),
        ("accelerate launch t.py", "--world-size N -- t.py`"),
        ("python3 -u t.py 'x", "record -- t.py"),
        ("-m", "-m MODULE"),
    ],
)
def test_a_launcher_is_answered_with_what_to_type(cli, line, advice):
    cli("record", "--", *line.split()).refused(advice)


def test_a_source_is_a_path_with_its_arguments():
    write("a/t.py", ""), write("b/t.py", "")
    lines = "a/t.py", "./a/../a/t.py", "b/t.py", "a/t.py 8"
    sources = [parse_script(line.split(), Window(), None).source for line in lines]
    assert sources[0] == sources[1] and len(set(sources)) == 3


@process
def test_ranks_of_a_real_torchrun_keep_separate_runs():
    script = PRODUCTS + "torch.distributed.init_process_group('gloo'); torch.distributed.barrier()"
    launch = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --no-python"
    record = [*SHAPELOG, "record", "--device", "cpu", write("train.py", script)]
    subprocess.run([sys.executable, *launch.split(), *record], check=True)
    assert set(rows("aten.mm.default").run) == {"user/train/cpu", "user/train/cpu/rank1"}


SHARDED = """
import os, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
assert dist.get_world_size() == torch.cuda.device_count() == 8
dist.barrier(dist.new_group(backend="gloo"))
mesh = init_device_mesh("cuda", (8,))
split = parallelize_module(nn.Linear(64, 256, bias=False).cuda(), mesh, ColwiseParallel())
split(torch.ones(5, 64, device="cuda"))
sharded = fully_shard(nn.Linear(48, 80, bias=False).cuda())
sharded(torch.ones(5, 48, device="cuda")).sum().backward()
torch.optim.SGD(sharded.parameters(), 0.1, foreach=False).step()
dcp.save(sharded.state_dict(), checkpoint_id="checkpoint")
dcp.load(sharded.state_dict(), checkpoint_id="checkpoint")
"""


@process
@pytest.mark.simulated_gpu
@pytest.mark.parametrize("flags", [["--world-size", 8], []], ids=["flag", "variable"])
def test_a_simulated_group_has_sharded_shapes(cli, monkeypatch, flags):
    if not flags:
        monkeypatch.setenv("WORLD_SIZE", "8")
    found = cli("record", "--device", "sim", *flags, write("train.py", SHARDED))
    assert found.status == 0, found.err
    assert any("f32[64,32]" in signature for signature in rows("aten.mm.default").signature)
    step = rows("aten.add_.Tensor").query("phase == 'optimizer'")
    assert "f32[10,48]" in step.signature.item() and "group" in step.caveats.item()
    assert not Path("checkpoint").exists()


MODERN = """
import threading, torch
with torch.device("meta"):
    torch.nn.Linear(4096, 4096)
x = torch.ones(8, 8, device="cuda")
weight = torch.ones(8, device="cuda", requires_grad=True)
outside_the_graph = threading.Thread(target=lambda: x.neg())
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, capture_error_mode="thread_local"):
    y = x @ x
    outside_the_graph.start()
    outside_the_graph.join()
    weight.tanh().sum().backward()
for _ in range(7):
    graph.replay()
torch.compile(lambda t: t.sin())(x)
"""


@process
@pytest.mark.simulated_gpu
def test_threads_graphs_meta_tensors_and_compiled_code(cli):
    found = cli("record", "--device", "sim", "--eager", write("train.py", MODERN))
    frame = pd.read_parquet("logs/local")
    counts = frame.groupby("op")["count"].sum()
    ops = "neg", "mm", "tanh_backward", "sin"
    assert [counts[f"aten.{op}.default"] for op in ops] == [1, 7, 7, 1]
    assert "aten.uniform_.default" not in counts and "meta tensors" in found.err
    assert "inductor-off" in frame.caveats[0] and "Inductor was turned off" in found.err
