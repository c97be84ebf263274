"""The formats of tools that benchmark and tune: tritonbench, TunableOp and BackendBench."""

import ast
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from helpers import recorded, saved

from shapelog.interop import backendbench, operatorbench, tunableop
from shapelog.interop.importing import read_foreign
from shapelog.interop.source import NotExpressible
from shapelog.query.calls import CallStats
from shapelog.store.read import read_rows

TUNED = """Validator,PT_VERSION,2.9.0
Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-
GemmAndBiasTunableOp_BFloat16_TN,tn_5_3_7_ld_7_7_5,Gemm_Hipblaslt_12,0.0125
GemmTunableOp_float_NT,nt_5_3_7,Default,2e-03
GemmStridedBatchedTunableOp_Half_NN,nn_5_3_7_B_2_ld_5_8_5
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_Half_TN,tn_32_16_64_ld_64_64_32_rw_1_bias_Half,D,1
"""


def calls_in(path):
    return [
        (e.signature.op, " ".join(map(str, e.signature.input_tensors)), e.count, e.measured_us)
        for e in read_foreign(Path(path))[1]
    ]


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace(",", ";").replace("0.0125", "0,0125").encode("utf-8-sig"),
        lambda text: f"sep=,\n{text}".replace("\n", "\n,").encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: ('"' + text.replace(",", '","').replace("\n", '",,\r\n"') + '"').encode(),
    ],
)
def test_tunableop_files_import_with_their_times(save):
    Path("tuned.csv").write_bytes(save(TUNED))
    scaled = "f8e4m3fn[16,64] f8e5m2[64,32]{1,64} f32[16,1] f32[1,32] f16[32]"
    assert calls_in("tuned.csv") == [
        ("aten.addmm.default", "bf16[5] bf16[3,7] bf16[7,5]{1,7}", 1, 12.5),
        ("aten.mm.default", "f32[3,7]{1,3} f32[7,5]", 1, 2),
        ("aten.bmm.default", "f16[2,3,7]{24,8,1} f16[2,7,5]", 1, None),
        ("aten._scaled_mm.default", scaled, 1, 1000),
    ]


@pytest.mark.parametrize(
    "line",
    [
        "GemmTunableOp_Int4_TN,tn_5_3_7",
        "GemmTunableOp_Half_TN,tn_5_3",
        "GemmTunableOp_Half_TN,tn_5_3_7_B_2",
        "GemmTunableOp_Half_TN,tn_5_3_7,Default,-1",
        "GemmTunableOp_Half_TN,tn_5_3_7,Default,0,25",
    ],
)
def test_a_bad_tunableop_line_is_named(cli, line):
    Path("tuned.csv").write_text(TUNED + line)
    cli("import", "tuned.csv").refused("tuned.csv:7")


def test_tunableop_exports_import_as_the_same_calls(cli):
    x, weight, bias = torch.ones(4, 8), torch.ones(3, 8), torch.ones(3)
    stack, padded = torch.ones(2, 5, 6), torch.ones(4, 9)[:, :8]
    log = saved(
        "log.parquet",
        lambda: (F.linear(x, weight, bias), x.T @ x, padded @ weight.T, stack.mT.bmm(stack)),
    )
    cli("export", "gemm", "--logs", log, "--format", "tunableop", "--out", "untuned.csv")
    expected = {row["signature"] for row in cli("show", "gemm", "--logs", log, "--json").rows}
    assert {str(entry.signature) for entry in read_foreign(Path("untuned.csv"))[1]} == expected
    assert len(expected) == 4


def stats_of(op, arguments):
    signature = operatorbench.read_call(op, f"(({arguments},), {{}})", 1).signature
    return CallStats(signature, "", None, None)


@pytest.mark.parametrize(
    ("op", "arguments", "reason"),
    [
        ("addmm.default", "T([3], f16), T([4, 8], f16), T([8, 3], f16)", "TN"),
        ("addmm.default", "T([1, 3], f16), T([4, 8], f16), T([8, 3], f16)", "release"),
        ("bmm.default", "T([2, 4, 8], f16, (40, 10, 1)), T([2, 8, 3], f16)", "padded"),
        ("mm.default", "T([40, 8], f16, (10, 1)), T([8, 3], f16)", "padded"),
        ("mm.dtype", "T([4, 8], f16), T([8, 3], f16), torch.float32", "output dtype"),
        ("bmm.dtype", "T([2, 4, 8], f16), T([2, 8, 3], f16), torch.float32", "output dtype"),
    ],
)
def test_tunableop_leaves_out_what_its_tuner_would_get_wrong(op, arguments, reason):
    with pytest.raises(NotExpressible, match=reason):
        tunableop.convert(stats_of(f"aten.{op}", arguments))


def test_an_addmm_of_a_whole_matrix_is_a_plain_gemm_to_tunableop():
    stats = stats_of("aten.addmm.default", "T([4, 3], f16), T([4, 8], f16), T([8, 3], f16)")
    assert tunableop.convert(stats) == "GemmTunableOp_Half_NN,nn_3_4_8_ld_3_8_3"


def product(strides, count=1, ms=None, **fields):
    fields = {"dtype": "fp16", "strides": str(strides), "M": "3", "N": "5", "K": "7", **fields}
    return {"count": count, "duration_ms": ms, "inputs": str(((), fields))}


def test_tritonbench_inputs_import_with_their_times(cli):
    plain = [[7, 1], [5, 1]]
    document = {
        "metadata": {"tritonbench_loader": "builtin"},
        "gemm": [product(plain, 1, 0.01), product(plain, 3, 0.03)],
        "addmm": [product([[0, 1], [7, 1], [1, 7]], 2, 0.5), product(plain, bias="[5]")],
        "bmm": [product([[21, 7, 1], [0, 5, 1]], B="2", dtype="bf16")],
        "aten.relu.default": [{"count": 6, "inputs": "((T([4], f32),), {})"}],
        "jagged_sum": [{"inputs": "((), {})"}],
    }
    Path("inputs.json").write_text(json.dumps(document))
    assert calls_in("inputs.json") == [
        ("aten.mm.default", "f16[3,7] f16[7,5]", 4, 25),
        ("aten.addmm.default", "f16[3,5]{0,1} f16[3,7] f16[7,5]{1,7}", 2, 500),
        ("aten.addmm.default", "f16[5] f16[3,7] f16[7,5]", 1, None),
        ("aten.bmm.default", "bf16[2,3,7] bf16[2,7,5]{0,5,1}", 1, None),
        ("aten.relu.default", "f32[4]", 6, None),
    ]
    assert "left out 1 input of jagged_sum" in cli("import", "inputs.json").err
    first = read_rows(Path("logs/local")).to_pylist()[0]
    assert "benchmarked" in first["caveats"] and first["kernels"] is None


@pytest.mark.parametrize(
    "fault", [{"M": "open('made', 'w')"}, {"K": "-1"}, {"dtype": "wide"}, {"ms": "fast"}]
)
def test_a_bad_tritonbench_input_is_named_and_never_run(cli, fault):
    plain = [[7, 1], [5, 1]]
    Path("inputs.json").write_text(json.dumps({"gemm": [product(plain), product(plain, **fault)]}))
    cli("import", "inputs.json").refused("inputs.json, input 2 of gemm")
    assert not Path("made").exists()


def test_tritonbench_gets_plain_products_by_their_sizes_and_other_calls_by_overload(cli):
    x, weight, bias = torch.ones(4, 8), torch.ones(3, 8), torch.ones(3)

    def calls():
        F.linear(x, weight, bias), x.T @ x, torch.bmm(x[None], weight.T[None])
        torch.addmm(bias, x, weight.T, beta=0.5), x[::2, ::2] @ x, F.embedding(bias.long(), x)

    log = saved("log.parquet", calls)
    flags = "--logs", log, "--format", "tritonbench", "--out", "inputs.json"
    assert "left out 1: tritonbench refuses" in cli("export", "gemm,embedding", *flags).err
    document = json.loads(Path("inputs.json").read_text())
    assert list(document) == ["addmm", "aten.addmm.default", "aten.mm.default", "bmm", "gemm"]
    assert ast.literal_eval(document["addmm"][0]["inputs"])[1] == {
        "dtype": "fp32",
        "strides": "[[0, 1], [8, 1], [1, 8]]",
        **{"M": "4", "N": "3", "K": "8", "bias": "[3]"},
    }
    cli("import", "inputs.json")
    before, after = (cli("show", "gemm", "--logs", at, "--json").rows for at in (log, "logs/local"))
    assert sorted(row["signature"] for row in before) == sorted(row["signature"] for row in after)

    cli("export", "bmm", *flags)
    assert json.loads(Path("inputs.json").read_text())["metadata"]["tritonbench_ops"] == ["bmm"]


def test_backendbench_is_told_what_it_cannot_run_or_judge(cli):
    x, rows = torch.ones(4, 8), torch.tensor([0, 3])
    query = torch.ones(1, 2, 4, 8, requires_grad=True)

    def calls():
        x.index_select(0, rows), F.embedding(rows, x), x[rows], x[1:].as_strided((2, 8), (8, 1), 16)
        torch.cat([x, x]), x.bernoulli(), x.relu(), rows + rows
        F.scaled_dot_product_attention(query, query, query).sum().backward()

    log = saved("log.parquet", calls)
    cli("export", "all", "--logs", log, "--format", "backendbench", "--out", "suite.parquet")
    exported = {r["op_name"].split(".")[1]: r for r in pq.read_table("suite.parquet").to_pylist()}
    attention = "_scaled_dot_product_flash_attention_for_cpu"
    expected = {
        (False, False): f"index_select embedding index as_strided {attention}_backward",
        (True, False): "cat bernoulli",
        (True, True): f"relu add {attention}",
    }
    for marks, names in expected.items():
        for row in map(exported.__getitem__, names.split()):
            assert (row["runnable"], row["included_in_benchmark"]) == marks, row
            assert bool(row["why_excluded"]) != row["included_in_benchmark"]


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("t.default", "T([4, 8], torch.float8_e4m3fn)"),
        ("index_put.default", "T([40, 4], f32), [T([40], b8)], T([31, 4], f32)"),
    ],
)
def test_backendbench_cannot_run_fp8_or_fill_a_random_mask(op, arguments):
    assert not backendbench.convert(stats_of(f"aten.{op}", arguments))["runnable"]


def test_backendbench_cannot_run_another_librarys_op():
    @torch.library.custom_op("shapelog_test::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    [signature] = recorded(halve, torch.ones(2))["shapelog_test.halve.default"]
    assert not backendbench.convert(CallStats(signature, "other", None, None))["runnable"]
