import pytest
import torch
import torch.nn.functional as F
from helpers import only, recorded
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from shapelog import ShapeLogError
from shapelog.core.ops import (
    count_bytes,
    count_flops,
    family_of,
    family_record,
    named_sizes,
    select_ops,
)

aten = torch.ops.aten


def ones(*shape, dtype=torch.float32):
    return torch.ones(*shape, device="meta", dtype=dtype, requires_grad=True)


def flash(*inputs):
    return aten._scaled_dot_product_flash_attention(*inputs)[0]


CALLS = {
    "mm": lambda: ones(2, 3) @ ones(3, 5),
    "addmm": lambda: F.linear(ones(2, 3), ones(5, 3), ones(5)),
    "bmm": lambda: ones(7, 2, 3) @ ones(7, 3, 5),
    "baddbmm": lambda: torch.baddbmm(ones(7, 2, 5), ones(7, 2, 3), ones(7, 3, 5)),
    "conv1d": lambda: F.conv1d(ones(2, 3, 11), ones(5, 3, 3), dilation=2),
    "conv2d": lambda: F.conv2d(ones(2, 3, 9, 8), ones(5, 3, 3, 2), ones(5), stride=2, padding=1),
    "grouped": lambda: F.conv2d(ones(2, 6, 9, 8), ones(4, 3, 3, 3).detach(), groups=2),
    "conv3d": lambda: F.conv3d(ones(2, 3, 5, 5, 5), ones(4, 3, 3, 3, 3)),
    "transposed": lambda: F.conv_transpose2d(ones(2, 3, 4, 5), ones(3, 7, 3, 3), stride=2),
    "flash": lambda: flash(ones(2, 3, 5, 8), ones(2, 3, 7, 8), ones(2, 3, 7, 8)),
    "efficient": lambda: aten._scaled_dot_product_efficient_attention(
        ones(2, 3, 5, 8), ones(2, 3, 7, 8), ones(2, 3, 7, 16), None, True
    )[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_flops_agree_with_torch(name):
    def step():
        CALLS[name]().sum().backward()

    with FlopCounterMode(display=False) as counter:
        step()
    calls = [item for counts in recorded(step).values() for item in counts.items()]
    assert sum((count_flops(s) or 0) * n for s, n in calls) == counter.get_total_flops() > 0


def test_a_grouped_weight_gradient_costs_one_forward_pass():
    logs = recorded(lambda: F.conv2d(ones(2, 6, 5, 5), ones(6, 1, 3, 3), groups=6).sum().backward())
    forward = 2 * (2 * 6 * 3 * 3) * (3 * 3)
    assert count_flops(only(logs, "aten.convolution_backward.default")) == 2 * forward


def test_no_op_that_torch_counts_is_unknown():
    counted = [str(op) for op in flop_registry if str(op).startswith(("aten.", "torch_attn."))]
    assert [op for op in counted if family_record(op).flops is None] == []


def test_sizes_and_bytes_of_a_product():
    signature = only(recorded(torch.mm, torch.ones(2, 3), torch.ones(5, 3).T), "aten.mm.default")
    assert named_sizes(signature) == {
        "batch": 1,
        "m": 2,
        "n": 5,
        "k": 3,
        "trans_a": False,
        "trans_b": True,
    }
    assert count_bytes(signature) == 4 * (2 * 3 + 3 * 5 + 2 * 5)


def test_unknown_costs_are_none_and_broadcasts_are_read_once():
    signature = only(recorded(torch.neg, torch.ones(3).expand(10, 3)), "aten.neg.default")
    assert (count_flops(signature), count_bytes(signature)) == (None, 4 * (3 + 30))


AVAILABLE = ["aten.mm.default", "aten.mm.out", "aten.addmm.default", "aten.add_.Tensor"]


@pytest.mark.parametrize(
    ("ops", "count"),
    [
        ("aten.mm.default", 1),
        ("aten::mm", 2),
        ("mm", 2),
        ("gemm", 3),
        ("add*", 2),
        ("mm,add_", 3),
        ("all", 4),
        ("conv", 0),
    ],
)
def test_the_ops_language(ops, count):
    assert len(select_ops(ops, AVAILABLE)) == count


def test_an_unknown_op_offers_the_nearest():
    with pytest.raises(ShapeLogError, match=r"nearest: aten\.addmm"):
        select_ops("aten.admm", AVAILABLE)


def test_families():
    ops = [
        "aten.relu_.default",
        "aten.max.other",
        "aten.max.dim",
        "aten.t.default",
        "lib.mm.default",
    ]
    assert list(map(family_of, ops)) == ["pointwise", "pointwise", "reduction", "view", "other"]
