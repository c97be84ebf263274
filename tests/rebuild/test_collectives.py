from dataclasses import replace

from shapelog.core.signature import Signature, TensorSpec
from shapelog.rebuild.verify.worker import check


def test_a_collective_is_verified_by_its_shapes_alone():
    part = TensorSpec((2, 3), "bf16", (3, 1), "cuda")
    inputs = ("input", part), ("group_size", 4), ("group_name", "0")
    op = "_c10d_functional.all_gather_into_tensor.default"
    gather = Signature(op, inputs, (replace(part, shape=(8, 3)),))
    assert check(gather, "cpu", 1e9, None)[0] == "shape-only"
    assert check(replace(gather, outputs=(part,)), "cpu", 1e9, None)[0] == "failed"
