"""A large call's wide reference is computed a block of rows at a time."""

import pytest
import torch
import torch.nn.functional as F
from helpers import only

from shapelog import ShapeLog, benchmark
from shapelog.bench.correctness import blocks
from shapelog.rebuild.call import rebuild


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "ELEMENTS_AT_A_TIME", 512)


def loss_step(dtype=torch.float32, cap=None, **options):
    x, weight = (torch.randn(n, 16, dtype=dtype, requires_grad=True) for n in (50, 64))
    with ShapeLog("log.parquet", fused=True) as log:
        logits = F.linear(x, weight)
        logits = torch.tanh(logits / cap) * cap if cap else logits
        target = torch.randint(64, (50,)).index_fill(0, torch.arange(20), -100)
        F.cross_entropy(logits.float(), target, **options).sum().backward()
    return log.logs


@pytest.mark.parametrize("op", ["fused.cross_entropy", "fused.linear_cross_entropy"])
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "sum"}, {"reduction": "none"}, {"label_smoothing": 0.1}, {"cap": 3}],
)
def test_a_loss_in_blocks_is_the_models_own(op, options):
    signatures = loss_step(**options)[op]
    assert len(signatures) == 2
    for call in map(rebuild, signatures):
        torch.testing.assert_close(blocks.loss_in_blocks(call, lambda tensor: tensor), call.run())


@pytest.mark.parametrize(
    "op", ["aten.mm.default", "aten._log_softmax.default", "aten.nll_loss_backward.default"]
)
def test_the_blocks_of_a_call_make_up_its_result(op):
    call = rebuild(next(iter(loss_step()[op])))
    parts = list(blocks.row_blocks(call, whole := call.run()))
    assert len(parts) > 1
    torch.testing.assert_close(torch.cat([part.run() for part, _, _ in parts]), whole)


def test_a_mistake_in_the_last_block_shows():
    def right(logits, target):
        return F.cross_entropy(logits.double(), target).float()

    def wrong(logits, target):
        logits.register_hook(lambda grad: torch.cat([grad[:-2], grad[-2:] * 1.2]))
        return right(logits, target)

    assert only(loss_step(torch.bfloat16), "aten.nll_loss_backward.default")
    settings = {"logs": "log.parquet", "phase": "backward", "check_only": True, "in_process": True}
    frame = benchmark("fused.cross_entropy", right, wrong, device="cpu", **settings)
    assert list(frame.status) == ["ok", "ok", "wrong"] and "from row 48" in frame.reason[2]
