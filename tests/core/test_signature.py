import json
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import only, recorded, recorded_again
from hypothesis import given
from hypothesis import strategies as st

from shapelog import open_logs
from shapelog.core.run import Entry, Run
from shapelog.core.signature import Opaque, Signature, Summary, Symbol, TensorSpec
from shapelog.store.write import write_log

DTYPES = ["bf16", "f16", "f32", "f64", "c64", "i8", "i32", "i64", "u8", "b8", "f8e4m3fn"]


@st.composite
def tensors(draw):
    shape = tuple(draw(st.lists(st.integers(0, 5), max_size=4)))
    strides = tuple(draw(st.integers(0, 30)) for _ in shape)
    dtype = draw(st.sampled_from(DTYPES))
    offset = draw(st.integers(0, 15)) * TensorSpec((), dtype, (), "cpu").itemsize % 16
    return TensorSpec(shape, dtype, strides, "cpu", offset)


summarised = st.just(
    TensorSpec((3,), "i64", (1,), "cuda", summary=Summary(-1, 9, 0.5, 2, True, False))
)
constants = st.sampled_from(
    [Symbol("dtype", "bfloat16"), Symbol("device", "cuda"), Opaque("Generator")]
)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.text()
values = st.recursive(
    scalars | st.complex_numbers() | constants | tensors() | summarised,
    lambda inner: st.lists(inner, max_size=3).map(tuple),
    max_leaves=6,
)


@given(st.lists(values, max_size=4), st.lists(tensors(), max_size=2), st.integers(1, 2**53))
def test_a_signature_survives_parquet(tmp_path, inputs, outputs, count):
    named = tuple((f"arg{index}", value) for index, value in enumerate(inputs))
    signature = Signature("lib.op.default", named, tuple(outputs))
    run = Run(suite="user", model="m", device="cpu", execution="real")
    write_log(tmp_path / "log.parquet", run, [Entry(signature, "forward", count)])
    [(found, found_count)] = open_logs(tmp_path / "log.parquet")["lib.op.default"].items()
    assert (found.id, found_count) == (signature.id, count)
    assert repr((found.inputs, found.outputs)) == repr((signature.inputs, signature.outputs))
    json.loads(signature.to_json(), parse_constant=pytest.fail)


@given(tensors())
def test_a_signature_survives_rebuilding(spec):
    signature = Signature("aten.clone.default", (("self", spec), ("memory_format", None)))
    assert recorded_again(signature) == [signature]


def test_text_form():
    a, b = torch.ones(2048, 768).bfloat16().to("meta"), torch.ones(768, 768).bfloat16().to("meta")
    text = "self:bf16[2048,768]|mat2:bf16[768,768]{1,768}->bf16[2048,768]"
    assert str(only(recorded(torch.mm, a, b.T), "aten.mm.default")) == text


def test_ids_never_change():
    x, rows = torch.ones(4, 8), torch.tensor([1, 2])
    logs = recorded(lambda: (x @ x.T, x.add(x, alpha=0.5), F.embedding(rows, x), x.sum(1)))
    ids = {op: only(logs, op).id for op in logs if "permute" not in op}
    assert ids == {
        "aten.mm.default": "5226a2ca5e130f42",
        "aten.add.Tensor": "41c2bac04f85603e",
        "aten.embedding.default": "fef033ef70ec0320",
        "aten.sum.dim_IntList": "5b4edfef7ae5f40b",
    }


def test_scalars_count_by_type_and_nans_together():
    x = torch.ones(2)
    logs = recorded(lambda: [x * n for n in (1, 1.0, True, math.nan, float("nan"), 0.0, -0.0)])
    assert sorted(logs["aten.mul.Tensor"].values()) == [1, 1, 1, 1, 1, 2]


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (lambda x: x[:4], lambda x: x[4:8], True),  # 16 bytes apart
        (lambda x: x[:4], lambda x: x[1:5], False),
        (lambda x: x[:4], lambda x: x[:8:2], False),
        (lambda x: x[:4], lambda x: x[:4].double(), False),
        (lambda x: x.as_strided((1, 4), (4, 1)), lambda x: x.as_strided((1, 4), (9, 1)), True),
        (lambda x: x.long(), lambda x: x.long() * 5, True),  # summaries never split
    ],
)
def test_what_makes_two_calls_the_same(first, second, same):
    tensors = first(torch.arange(16.0)), second(torch.arange(16.0))
    assert len(recorded(lambda: [t.neg() for t in tensors])["aten.neg.default"]) == 2 - same


def test_aliased_arguments_differ_from_distinct_ones():
    x, y = torch.ones(2), torch.ones(2)
    assert len(recorded(lambda: (x + x, x + y))["aten.add.Tensor"]) == 2


@pytest.mark.parametrize(
    "text",
    [
        "[]",
        '{"inputs":{"a":NaN},"outputs":[]}',
        '{"inputs":{"a":{"eval":"1"}},"outputs":[]}',
        '{"inputs":{"a":{"tensor":{"shape":[-1],"dtype":"f32","strides":[1],"device":"cpu"}}},"outputs":[]}',
        '{"inputs":{"a":' + "[" * 99 + "]" * 99 + '},"outputs":[]}',
    ],
)
def test_parsing_refuses_what_we_never_write(text):
    with pytest.raises(ValueError):
        Signature.parse("aten.neg.default", text)
