import dataclasses
from pathlib import Path

import pytest
from helpers import FIXTURES, products
from logs_by_hand import attention, call, mm, relu, tensor, write

import shapelog
from shapelog.bench.replay.files import write_results
from shapelog.bench.replay.outcomes import Checked, Status
from shapelog.bench.replay.results import Result
from shapelog.core.cards import CARDS
from shapelog.core.signature import Opaque, Signature, TensorSpec

BIG, WIDE = mm(8192, 8192, 8192), relu(8192, 65536)
DATASHEET = "bf16_tflops = 989\ntb_per_s = 3.35\ngib = 16\n"


@pytest.fixture
def times(cli):
    def of(*signatures, on="h100"):
        folder = write(f"logs{len(list(Path().iterdir()))}", dict.fromkeys(signatures, 1))
        rows = cli("show", "all", "--logs", folder, "--on", on, "--json").rows
        by_id = {row["id"]: row["estimated_us"] for row in rows}
        return [by_id[signature.id] for signature in signatures]

    return of


@pytest.mark.parametrize("key", CARDS)
def test_large_calls_come_near_the_datasheet(times, key):
    card = CARDS[key]
    product, pointwise, decode = times(BIG, WIDE, attention(1, 32768), on=key)
    assert 0.9 < product / (2 * 8192**3 / card.peak_flops("bf16") * 1e6) < 2
    assert 1 <= pointwise / (4 * 8192 * 65536 / card.bytes_per_second * 1e6) < 1.5
    assert 1 <= decode / (4 * 8 * 8 * 32768 * 128 / card.bytes_per_second * 1e6) < 2


def test_dtype_and_alignment_count(times):
    bf16, fp8, fp32, odd = times(
        BIG, mm(8192, 8192, 8192, "f8e4m3fn"), mm(8192, 8192, 8192, "f32"), mm(8192, 8191, 8192)
    )
    assert fp8 < 0.8 * bf16 and fp32 > 8 * bf16 and odd > 1.5 * bf16


def test_attention_skips_what_it_does_not_see(times):
    def windowed(q_len, left):
        query, key = tensor(8, q_len, 32, 128), tensor(8, 8192, 8, 128)
        options = {"is_causal": True, "window_size_left": left}
        return call("_flash_attention_forward", query, query=query, key=key, value=key, **options)

    full, causal, window, decode, decode_window = times(
        attention(8192, 8192), *(windowed(q, left) for q in (8192, 1) for left in (-1, 511))
    )
    assert 0.45 < causal / full < 0.65 and window < causal / 3 and decode_window < decode / 3


def test_experts_read_each_weight_once(times):
    experts, offsets = tensor(64, 4096, 4096), tensor(64, dtype="i32")
    rows = tensor(256, 4096)
    [grouped] = times(call("_grouped_mm", rows, self=rows, mat2=experts, offs=offsets))
    assert 1 < grouped / (2 * experts.numel / 3.35e6) < 1.6


def test_views_allocations_and_host_calls_cost_the_gpu_nothing(times):
    x = tensor(4096, 4096)
    free = call("t", x, self=x), call("empty_like", x, self=x), relu(4096, 4096, device="cpu")
    assert times(*free) == [0, 0, 0]


@pytest.mark.parametrize(
    ("signature", "words"),
    [
        (mm(128, 30522, 512), "no multiple of 16 bytes"),
        (call("_softmax", tensor(8, 4096), self=tensor(8, 4096), dim=1), "three times"),
        (call("_softmax", tensor(8, 4096), self=tensor(8, 4096), dim=0), None),
        (relu(64, 64, strides=(128, 1)), "vector loads"),
        (relu(64, 64, strides=(1, 64)), None),
        (call("_to_copy", tensor(64), self=tensor(64, device="cpu")), "host and the GPU"),
        (mm(141, 512, 512), None),
        (mm(512, 30522, 512, "f32"), "without tensor cores"),
    ],
)
def test_a_signatures_page_names_its_slow_path(cli, signature, words):
    page = " ".join(cli("show", signature.id, "--logs", write("logs", {signature: 1})).out.split())
    assert page.count("slow path:") == bool(words) and (words or "estimated:") in page


def test_a_step_is_the_sum_of_its_calls_and_ignores_measurements(cli, times):
    logs = write("logs", {BIG: 3, WIDE: 2}, measured={BIG: 1.0}, peak=30 * 2**30, batch_size=4)
    product, pointwise = times(BIG, WIDE)
    h100, small = cli("estimate", "--logs", logs, "--on", "h100,rtx4090", "--json").rows
    assert h100["by_family"] == pytest.approx({"gemm": 3 * product, "pointwise": 2 * pointwise})
    assert h100["low_us"] < h100["time_us"] == pytest.approx(3 * product + 2 * pointwise)
    assert h100["time_us"] < h100["high_us"] and "speedup" not in h100
    assert (h100["fits"], small["fits"], small["card"]) == (True, False, "rtx4090")
    frame = shapelog.estimate(logs, batch_size=4)
    assert list(frame) == list(h100) and frame["time_us"].tolist() == [h100["time_us"]]
    table = cli("estimate", "--logs", logs).out
    assert "30.0" in table and "one step in compute kernels" in " ".join(table.split())


def test_intervals_are_wide_without_evidence_and_say_so(cli):
    Path("card.toml").write_text(DATASHEET)

    def width(logs, *flags):
        found = cli("estimate", "--logs", logs, *flags, "--json")
        return found.rows[0]["high_us"] / found.rows[0]["low_us"], found.err

    plain, notes = width(write("eval", {BIG: 1}))
    assert "wide" not in notes
    custom = call("mylib.op.default", tensor(4096), x=tensor(4096), state=Opaque("State"))
    for wide, notes in (
        width(write("train", {BIG: 1}, mode="train")),
        width("eval", "--on", "card.toml"),
        width(write("custom", {custom: 1})),
    ):
        assert wide > 2 * plain and "wide" in notes


def test_a_custom_op_is_not_charged_for_a_whole_cache(times):
    keys, cache = tensor(16, 128), tensor(2**24, 128)
    store = Signature("mylib.store.default", (("keys", keys), ("cache", cache)))
    lookup = Signature("mylib.scan.default", store.inputs, (keys,))
    stored, scanned = times(store, lookup)
    assert stored < 10 and scanned > 1000


def test_sparse_and_empty_tensors_cost_what_they_hold(times):
    graph = TensorSpec((10**6, 10**6), "f32", None, "cuda", layout="sparse_coo", sparsity=(99, 0))
    nodes = tensor(10**6, 1, dtype="f32")
    found = times(call("mm", nodes, self=graph, mat2=nodes), mm(0, 8, 8), mm(8, 8, 0), relu(0, 4))
    assert all(0 < us < 50 for us in found)


def test_only_a_card_without_fp8_gets_a_note(cli):
    write("logs", {mm(64, 64, 64, "f8e4m3fn"): 1}, model="narrow")
    write("logs", {BIG: 1}, card="a100")
    assert "bf16 rate" not in cli("estimate", "--logs", "logs").err
    assert "run of narrow, so they get" in cli("estimate", "--logs", "logs", "--on", "a100").err


def test_a_datasheet_gives_about_what_its_card_does():
    Path("card.toml").write_text("\ufeffname = 'Mine'\r\n" + DATASHEET, encoding="utf-8")
    logs = write("logs", {BIG: 1, WIDE: 1}, peak=20 * 2**30)
    frame = shapelog.estimate(logs, on=["h100", Path("card.toml")])
    assert frame["card"].tolist() == ["h100", "Mine"] and frame["fits"].tolist() == [True, False]
    assert frame["time_us"][1] == pytest.approx(frame["time_us"][0], rel=0.15)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("bf16_tflops = 989\ngib = 16", ["lacks tb_per_s"]),
        (DATASHEET + "fp8_tflop = 1", ["fp8_tflops"]),
        (DATASHEET + "l2_mib = '50'", ["l2_mib", "positive"]),
        ("gib 16", ["line 1"]),
    ],
)
def test_bad_datasheets(cli, text, words):
    Path("card.toml").write_text(text)
    cli("estimate", "--on", "card.toml").refused("card.toml", *words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--on", "h300"], ["h200", "TOML"]),
        (["--speedup", "gemm"], ["gemm=1.2"]),
        (["--speedup", "gemm=0"], ["above 0"]),
        (["--speedup", "gemm=nan"], ["above 0"]),
        (["--speedup", "gem=2"], ["gemm"]),
    ],
)
def test_bad_flags(cli, flags, words):
    cli("estimate", "--logs", write("logs", {BIG: 1}), *flags).refused(*words)


def test_a_log_without_a_card_needs_one_and_has_no_peak(cli):
    log = products("cpu.parquet", (2, 4, 8, 1000))
    cli("estimate", "--logs", log).refused("--on")
    found = cli("estimate", "--logs", log, "--on", "h100", "--json")
    assert found.rows[0]["time_us"] > 1000 and "launches, not the kernels" in found.err
    old = cli("estimate", "--logs", FIXTURES / "log-format-1.parquet", "--on", "a100", "--json")
    assert {(row["gpu_peak_bytes"], row["fits"]) for row in old.rows} == {(None, None)}
    assert "peak memory is unknown" in old.err
    assert "launches" not in cli("estimate", "--logs", write("logs", {BIG: 1})).err


def test_speedups_follow_amdahls_law(cli):
    logs = write("logs", {BIG: 1, WIDE: 1})
    [row] = cli("estimate", "--logs", logs, "--speedup", "gemm=2", "--json").rows
    gain = row["time_us"] / (row["time_us"] - row["by_family"]["gemm"] / 2)
    assert row["speedup"] == pytest.approx(gain)
    later_wins = shapelog.estimate(logs, speedup={"all": 2, "relu": 1})
    assert later_wins["speedup"][0] == pytest.approx(gain)

    def result(signature, **fields):
        names = {"id": signature.id, "op": signature.op, "signature": str(signature)}
        return Result(**names, count=1, impl="mine", position=1, **fields)

    def credited(results, **environment):
        write_results(Path("results.parquet"), results, environment)
        return cli("estimate", "--logs", logs, "--results", "results.parquet", "--json")

    right, wrong = result(BIG, status=Status.OK, speedup=2), result(WIDE, status=Status.WRONG)
    assert credited([right], device="cuda").rows[0]["speedup"] == pytest.approx(gain)
    credited([right, wrong], device="cuda").refused("was wrong on 1")
    credited([right], device="cpu").refused("timed on a CPU")
    credited([dataclasses.replace(right, checked=Checked.NONE)], device="cuda").refused("checked")


def test_no_matching_run_gives_an_empty_table(cli):
    logs = write("logs", {BIG: 1})
    assert cli("estimate", "--logs", logs, "--tp", 8, "--json").rows == []
    assert shapelog.estimate(logs, tp=8).empty
    assert cli("show", "--logs", logs, "--tp", 8).status == 0


def test_show_ranks_by_measured_time_where_there_is_one(cli):
    small = mm(64, 64, 64)
    logs = write("logs", {BIG: 1, small: 2, WIDE: 5}, measured={BIG: 10.0, small: 45.0, WIDE: 0.0})

    def order(*flags):
        return [row["id"] for row in cli("show", "all", "--logs", logs, *flags, "--json").rows]

    assert order("--by", "calls") == [WIDE.id, small.id, BIG.id]
    assert order() == [small.id, BIG.id, WIDE.id]
    assert order("--by", "time", "--on", "a100")[-1] == small.id
    found = cli("show", "all", "--logs", logs, "--cover", 0.85)
    assert "90.0% of measured time" in found.err and " 45us" in found.out


def test_each_model_counts_equally(cli):
    small = mm(64, 64, 64)
    write("logs", {BIG: 900, mm(8192, 8192, 8192, transposed=True): 100}, model="large")
    write("logs", {small: 1}, model="small", card="a100")
    rows = cli("show", "gemm", "--logs", "logs", "--cover", 0.9, "--json").rows
    assert [(row["id"], row["card"]) for row in rows] == [(small.id, "a100"), (BIG.id, "h100")]
    assert [row["time_share"] for row in rows] == pytest.approx([0.5, 0.45])


def test_show_tells_a_models_runs_apart(cli):
    write("logs", {BIG: 1}, batch_size=1, seq_len=8192, tp=8)
    write("logs", {mm(64, 64, 64): 1}, batch_size=1, seq_len=64)
    assert "net s8192 tp8" in cli("show", "gemm", "--logs", "logs").out
    assert "1 8192 8 h100" in " ".join(cli("show", BIG.id, "--logs", "logs").out.split())
