"""What `compare` and the gates make of saved results, and what a results file keeps."""

import random
from pathlib import Path

import pytest
from helpers import products

import shapelog
from shapelog.bench.replay.files import read_results, write_results
from shapelog.bench.replay.outcomes import Status
from shapelog.bench.replay.results import Result, stop_text

HERE = "--logs", "log.parquet", "--device", "cpu", "--in-process", "--budget", 0.5


def save(name, times_us, noise=0.01):
    chance, results = random.Random(name), []
    for place, us in enumerate(times_us):
        samples = [us * chance.uniform(1 - noise, 1 + noise) for _ in range(40)]
        names = {"id": f"{place:016x}", "op": "aten.mm.default", "signature": "", "impl": "aten"}
        results.append(Result(**names, count=1, status=Status.OK, median_us=us, samples_us=samples))
    write_results(Path(name), results, {"device": "cpu"})
    return name


@pytest.mark.parametrize(
    ("new", "noise", "flags", "status"),
    [
        ([10, 100], 0.01, [], 0),
        ([10, 120], 0.01, [], 1),
        ([10], 0.01, [], 1),  # most of the old file's time is missing
        ([10], 0.01, ["--min-coverage", 0], 0),
        ([10, 100], 0.9, [], 1),  # the samples cannot tell
    ],
)
def test_compare_passes_only_what_it_has_judged(cli, new, noise, flags, status):
    files = save("old.parquet", [10, 100]), save("new.parquet", new, noise)
    assert cli("compare", *files, "--fail-slower", 5, *flags).status == status


def test_a_check_needs_coverage():
    def only_small(a, b):
        return a @ b if len(a) < 100 else NotImplemented

    products("log.parquet", (8, 8, 8, 1), (256, 256, 256, 1))
    settings = {"logs": "log.parquet", "device": "cpu", "in_process": True, "check_only": True}
    [tripped] = shapelog.benchmark("mm", only_small, **settings).attrs["tripped_gates"]
    assert "`min_coverage` asks for 90" in tripped
    assert not shapelog.benchmark("mm", only_small, min_coverage=0, **settings).attrs[
        "tripped_gates"
    ]


def test_an_empty_replay_keeps_the_saved_rows(cli):
    products("log.parquet", (8, 8, 8, 1))
    before = Path(save("keep.parquet", [10])).read_bytes()
    found = cli("replay", "mm", *HERE, "--where", "m>999", "--out", "keep.parquet")
    assert found.status == 1 and Path("keep.parquet").read_bytes() == before


def test_a_stopped_replay_is_counted_against_all_that_was_selected(cli):
    Path("stops.py").write_text(
        "def mm(a, b):\n    if len(a) < 99: raise KeyboardInterrupt\n    return a @ b"
    )
    products("log.parquet", (8, 8, 8, 1), (16, 8, 8, 1), (128, 64, 64, 1))
    found = cli("replay", "mm", *HERE, "--impl", "stops.py:mm", "--out", "out.parquet")
    assert found.status == 130 and "Timed 1 of 3" in found.out
    assert stop_text(read_results(Path("out.parquet")).results) == "stopped after 1 of 3 signatures"
