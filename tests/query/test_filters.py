"""Filters that are repeated, the arithmetic of `--where`, and what is drawn into a pipe."""

import pyarrow.parquet as pq
import pytest
from helpers import products

from shapelog._util.errors import ShapeLogError
from shapelog._util.globs import match_names
from shapelog.cli.output import with_progress
from shapelog.query.conditions import Condition

GEMM = {"m": 96, "n": 50257, "k": 768, "trans_a": False, "window": None}
CONV = {"kernel": (3, 3), "stride": (2, 1)}


@pytest.fixture
def sizes_shown(cli, tmp_path):
    for name, rows in {"a": 2, "b": 12, "c": 16}.items():
        products(tmp_path / "runs" / f"{name}.parquet", (rows, 4, 8, 1))

    def shown(*flags):
        found = cli("show", "mm", "--logs", tmp_path / "runs", *flags, "--json")
        return sorted(row["m"] for row in found.rows)

    return shown


def test_repeated_filters_add_up(sizes_shown, tmp_path):
    runs = {row["model"]: row["run"] for row in pq.read_table(tmp_path / "runs").to_pylist()}
    assert sizes_shown("--models", "a", "--models=c") == [2, 16]
    assert sizes_shown("--models", "a,b", "--models", "a") == [2, 12]
    assert sizes_shown("--run", runs["a"], "--run", runs["b"]) == [2, 12]
    assert sizes_shown("--phase", "forward", "--phase", "backward") == [2, 12, 16]
    assert sizes_shown("--where", "m % 8 != 0", "--where", "m*n > 2e1") == [12]
    assert sizes_shown("--where", "m=2 or m=16", "--where", "m>2") == [16]


def test_list_flags_that_are_no_filters_add_up_too(cli, tmp_path):
    log = products(tmp_path / "a.parquet", (2, 4, 8, 1))
    repeated = cli("estimate", "--logs", log, "--on", "a100", "--on", "h100", "--json").rows
    assert len(repeated) == 2
    assert repeated == cli("estimate", "--logs", log, "--on", "a100,h100", "--json").rows


def test_a_second_input_is_refused_and_not_dropped(cli):
    cli("show", "--logs", "a", "--logs", "b").refused("--logs", "one path")


def test_a_runs_name_can_hold_commas():
    known = ["a+mm", "a+mm,bmm", "b"]
    assert match_names("run", ["a+mm,bmm"], known) == ["a+mm,bmm"]
    assert match_names("run", ["b,a+mm,bmm,a+mm"], known) == ["b", "a+mm,bmm", "a+mm"]
    with pytest.raises(ShapeLogError, match="'c'"):
        match_names("run", ["b,c"], known)


@pytest.mark.parametrize(
    ("sizes", "true", "false"),
    [
        (GEMM, "n % 8 != 0", "k%8!=0"),
        (GEMM, "m*n > 1e6", "m*k > 1e6"),
        (GEMM, "(m + 32) // 64 = 2", "m + 32 // 64 == 2"),
        (GEMM, "k / m = 2**3", "-k >= -m"),
        (GEMM, "64 <= m < k", "64 <= k < m"),
        (GEMM, "m=1 or k=0768", "m=1 and k=768"),
        (GEMM, "trans_a=False", "trans_a=true"),
        (GEMM, "window>0 or m>0", "window + 1 != 0"),
        (CONV, "kernel=3x3", "kernel=3x3x3"),
        (CONV, "kernel % 2 = 1", "stride=2"),
        (CONV, "stride != 1", "kernel != 3"),
        (CONV, "kernel - stride = 1x2", "m != 1"),
    ],
)
def test_where_takes_arithmetic(sizes, true, false):
    assert Condition(true).holds(sizes) and not Condition(false).holds(sizes)


@pytest.mark.parametrize(
    "text",
    [
        *("m", "n % 8", "m >", "m > 1k", "m>1or", "m = 'a'", "m.real > 1", "exit(3) > 0"),
        *("m is 1", "m > None", "m > 1j", "m>1 # k", "m\0>1", "(m>1)+1>0", "m > " + "9" * 350),
        *("m % 0 = 0", "9**9**9 > m", "(-m)**0.5 > 1", "-" * 5000 + "m>1", "(" * 300 + "m>1"),
    ],
    ids=lambda text: repr(text[:12]),
)
def test_a_bad_test_gets_one_line(text):
    with pytest.raises(ShapeLogError, match="`where`") as caught:
        Condition(text).holds(GEMM)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 200


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_bar_is_drawn_only_on_a_terminal(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    assert list(with_progress((n for n in range(3)), 3, "call")) == [0, 1, 2]
    assert bool(capsys.readouterr().err) == is_terminal
