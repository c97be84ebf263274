import collections
import contextlib
import csv
import gzip
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import products, recorded, saved, train_step
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ExecutionTraceObserver, profile

from shapelog import ShapeLogError, open_logs
from shapelog._util import limits
from shapelog.core.ops import family_of
from shapelog.interop import operatorbench
from shapelog.interop.importing import read_foreign

TEXT = """Operator: aten.mm.default
cnt: 12, ((T([4, 8], f16), T([8, 3], f16, stride=(1, 8))), {})

Operator: aten.sum.SymInt
cnt: 2, ((T([4, 8], f16), [0], True), {})
Operator: aten.embedding.default
cnt: 1, ((T([50, 8], f16), T([4, 6], i64)), {})
"""
ORIGINAL = {"aten.mm.default": collections.Counter({"input:f32[2,10]|mat2:f32[10,5]->f32[2,5]": 3})}


def heavy_counts(logs):
    heavy = [calls for op, calls in logs.items() if family_of(op) in ("gemm", "conv")]
    return {s.id: count for calls in heavy for s, count in calls.items()}


def traced(step, folder):
    observer = ExecutionTraceObserver().register_callback(str(folder / "execution.json"))
    with profile(record_shapes=True, execution_trace_observer=observer) as trace:
        step()
    trace.export_chrome_trace(str(folder / "chrome.json"))
    return folder / "chrome.json", folder / "execution.json"


@pytest.mark.parametrize("kind", ["cnn", "transformer"])
def test_traces_count_products_and_convolutions_as_shapelog_does(cli, tmp_path, kind):
    step = train_step(kind)
    expected = heavy_counts(recorded(step))
    for trace in traced(step, tmp_path):
        assert cli("import", trace, "--logs", trace.stem).status == 0
        assert heavy_counts(open_logs(trace.stem)) == expected != {}
        frame = pd.read_parquet(trace.stem)
        assert set(frame.phase) == {"forward", "backward", "optimizer"}
        assert all(len(caveats) for caveats in frame.caveats)


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: gzip.compress(f"\n\n{text}\n\n".encode()),
    ],
)
def test_text_logs_in_any_encoding_count_once(cli, encode):
    Path("net.TXT").write_bytes(encode(TEXT))
    assert cli("import", "net.TXT").status == cli("import", "net.TXT").status == 0
    counts = {op: calls.total() for op, calls in open_logs().items()}
    assert counts == {"aten.mm.default": 12, "aten.sum.dim_IntList": 2, "aten.embedding.default": 1}


def test_a_file_replaces_only_its_own_earlier_import(cli):
    for rank in ("r0", "r1"):
        Path(rank).mkdir()
        Path(rank, "net.txt").write_text(TEXT)
    assert "replaced" not in cli("import", "r0/net.txt").err + cli("import", "r1/net.txt").err
    assert "replaced the earlier run" in cli("import", "r0/net.txt").err
    assert open_logs()["aten.mm.default"].total() == 2 * 12


def test_text_that_is_not_unicode_is_refused_by_its_line(cli):
    Path("folder").mkdir()
    Path("folder/picture.png").write_bytes(b"\x89PNG\r\n\xff")
    Path("folder/net.txt").write_bytes(f"{TEXT}cnt: 1, (('é',), {{}})".encode("latin-1"))
    log_and_picture = cli("import", "folder", "--json").rows
    assert [row["status"] for row in log_and_picture] == ["failed", "skipped"]
    cli("import", "folder/net.txt").refused("net.txt:8", "save the file as UTF-8")


def test_a_bug_in_a_reader_is_not_blamed_on_the_file(monkeypatch):
    monkeypatch.setattr(operatorbench, "bind", lambda *_, **__: {}["slip"])
    Path("net.txt").write_text(TEXT)
    with pytest.raises(KeyError):
        read_foreign(Path("net.txt"))


@pytest.mark.process
def test_imported_calls_run(cli):
    Path("net.txt").write_text(TEXT)
    cli("import", "net.txt")
    assert [row["status"] for row in cli("verify", "--json").rows] == ["ran"] * 3


@pytest.mark.parametrize(
    "line",
    [
        "cnt: 1, ((open('made', 'w'),), {})",
        "cnt: 1, ((T.__class__,), {})",
        "cnt: 1, ((" + "[" * 80 + "]" * 80 + ",), {})",
        "cnt: 1, ((T([2], ",
        "rubbish",
    ],
)
def test_a_bad_line_is_named_and_never_run(cli, line):
    Path("net.txt").write_text(f"{TEXT}{line}\n")
    cli("import", "net.txt").refused("net.txt:8")
    assert not Path("made").exists()


def test_the_original_pickle_opens_directly():
    Path("old.pkl").write_bytes(
        pickle.dumps(collections.defaultdict(collections.Counter, ORIGINAL))
    )
    [(signature, count)] = open_logs("old.pkl")["aten.mm.default"].items()
    assert (str(signature), count) == ("self:f32[2,10]|mat2:f32[10,5]->f32[2,5]", 3)


def test_a_pickle_runs_no_code():
    class Maker:
        def __reduce__(self):
            return os.mkdir, ("made",)

    Path("old.pkl").write_bytes(pickle.dumps({"op": Maker()}))
    with pytest.raises(ShapeLogError, match="holds only counts"):
        open_logs("old.pkl")
    assert not Path("made").exists()


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_TEXT_BYTES"])
def test_a_file_that_unpacks_past_the_limit_is_refused(cli, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 10_000)
    Path("net.gz").write_bytes(gzip.compress(TEXT.encode() * 1000))
    cli("import", "net.gz").refused("net.gz", "limit")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    from shapelog.cli import run

    folder = tmp_path_factory.mktemp("samples")
    layer, x = torch.nn.Linear(3, 3), torch.ones(2, 3)
    files = traced(lambda: layer(x).relu(), folder)
    log = products(folder / "log.parquet", (2, 3, 4, 1))
    run(
        [
            "export",
            "mm",
            "--logs",
            str(log),
            "--format",
            "backendbench",
            "--out",
            str(folder / "bb"),
        ]
    )
    contents = [path.read_bytes() for path in (*files, folder / "bb")]
    return [*contents, TEXT.encode(), gzip.compress(TEXT.encode()), pickle.dumps(ORIGINAL)]


def survives(content):
    Path("damaged").write_bytes(content)
    with contextlib.suppress(ShapeLogError):
        assert read_foreign(Path("damaged"))[1]


@pytest.mark.parametrize("which", range(6))
@settings(max_examples=30)
@given(st.data())
def test_damaged_bytes_give_only_our_error(samples, which, data):
    content = bytearray(samples[which])
    start = data.draw(st.integers(0, len(content) - 1))
    content[start : start + data.draw(st.integers(0, 9))] = data.draw(st.binary(max_size=4))
    survives(content)


@pytest.mark.parametrize("which", range(2))
@given(st.randoms(use_true_random=False), st.sampled_from([None, -1, 1e400, "x", [], [[]], {}]))
def test_traces_with_wrong_values_give_only_our_error(samples, which, random, value):
    document = json.loads(samples[which])
    events = document.get("nodes") or [
        e for e in document["traceEvents"] if e.get("cat") == "cpu_op"
    ]
    node = random.choice(events)
    while True:
        key = random.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and random.random() < 0.8):
            break
        node = node[key]
    node[key] = value
    survives(json.dumps(document).encode())


@pytest.mark.parametrize("name", ["operatorbench", "tritonbench", "backendbench"])
def test_exports_import_again(cli, name):
    log = saved("step.parquet", train_step("cnn"))
    assert cli("export", "all", "--logs", log, "--format", name, "--out", "exported").status == 0
    assert cli("import", "exported").status == 0

    def calls(logs):
        found = collections.Counter()
        for op, counts in logs.items():
            for signature, count in counts.items():
                found[op, str(signature).partition("->")[0]] += count
        return found

    assert calls(open_logs()) == calls(open_logs(log))


def test_tunableop_lines(cli):
    x, weight, bias = torch.ones(4, 8), torch.ones(3, 8), torch.ones(3)
    log = saved("log.parquet", lambda: (F.linear(x, weight, bias), x.T @ x, x.relu()))
    found = cli("export", "all", "--logs", log, "--format", "tunableop", "--out", "untuned.csv")
    assert sorted(Path("untuned.csv").read_text().split()) == [
        "GemmAndBiasTunableOp_float_TN,tn_3_4_8_ld_8_8_3",
        "GemmTunableOp_float_NT,nt_8_8_4_ld_8_8_8",
    ]
    assert "left out" in found.err


def test_csv_holds_no_formula(cli):
    log = products("=cmd().parquet", (2, 3, 4, 5))
    cli("export", "mm", "--logs", log, "--format", "csv", "--out", "out.csv")
    [row] = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert (row["models"], row["m"], row["count"]) == ("'=cmd()", "2", "5")


@pytest.mark.process
@pytest.mark.parametrize("kind", ["cnn", "transformer"])
def test_the_script_makes_every_call_with_torch_alone(cli, kind):
    log = saved("step.parquet", train_step(kind))
    cli("export", "all", "--logs", log, "--format", "script", "--out", "calls.py")
    done = subprocess.run([sys.executable, "calls.py", "cpu"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed = {line.split()[0] for line in done.stdout.splitlines()}
    assert printed == {f"call_{key}" for key in pd.read_parquet(log).id}
    assert "import shapelog" not in Path("calls.py").read_text()
