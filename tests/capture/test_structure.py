"""Masks and group sizes are recorded by their structure, and rebuilt to match."""

import pytest
import torch
import torch.nn.functional as F
from helpers import only, recorded, recorded_again
from hypothesis import given
from hypothesis import strategies as st

from shapelog import ShapeLog
from shapelog.capture.recorder.structure import mask_structure
from shapelog.core.signature import Mask, Signature
from shapelog.rebuild.rules.masks import mask_values

ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"
KEYS = torch.arange(12)
CAUSAL = KEYS[:, None] >= KEYS
WINDOW = CAUSAL & (KEYS[:, None] - 4 < KEYS)
PADDED = (torch.tensor([[12], [7]]) > KEYS)[:, None, None]
LEFT_PADDED = CAUSAL & (torch.tensor([[0], [5]]) <= KEYS)[:, None, None]


def attend(*masks):
    x = torch.randn(2, 3, 12, 8)
    for mask in masks:
        F.scaled_dot_product_attention(x, x, x, mask)


@pytest.mark.parametrize(
    ("mask", "kind"),
    [
        (CAUSAL, "causal"),
        (WINDOW, "causal window 4"),
        (PADDED, "padded"),
        (CAUSAL & PADDED, "causal padded"),
        (LEFT_PADDED, "causal padded"),
        (LEFT_PADDED | ~LEFT_PADDED.any(-1, keepdim=True), "causal padded"),
        (torch.ones(12, 12, dtype=torch.bool), "hides nothing"),
        (torch.ones(2, 3, 12, 12).masked_fill(~CAUSAL, -1e9), "causal bias"),
        (CAUSAL & (KEYS % 2 == 0), None),
    ],
)
def test_a_masks_kind_is_recorded_and_stored(mask, kind):
    signature = only(recorded(attend, mask), ATTENTION)
    assert signature.mask == Signature.parse(ATTENTION, signature.to_json()).mask == kind


def test_calls_of_one_id_get_a_row_for_each_kind_of_mask():
    other_lengths = (torch.tensor([[3], [9]]) > KEYS)[:, None, None]
    counts = recorded(attend, CAUSAL, WINDOW, WINDOW, PADDED, other_lengths)[ATTENTION]
    assert {s.mask: n for s, n in counts.items()} == {
        "causal": 1,
        "causal window 4": 2,
        "padded": 2,
    }
    assert len({signature.id for signature in counts if "causal" in signature.mask}) == 1


def test_without_values_nothing_is_read():
    with ShapeLog(values=False) as log:
        attend(CAUSAL, WINDOW)
    assert only(log.logs, ATTENTION).mask is None


@given(
    lengths=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    lowest=st.none() | st.integers(-6, 0),
    highest=st.none() | st.integers(0, 6),
    cuts=st.none()
    | st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=2, max_size=2),
)
def test_any_band_with_padding_is_rebuilt_as_it_was(lengths, lowest, highest, cuts):
    q_len, kv_len = lengths
    diagonals = torch.arange(kv_len) - torch.arange(q_len)[:, None]
    visible = (diagonals >= (-99 if lowest is None else lowest)) & (
        diagonals <= (99 if highest is None else highest)
    )
    visible = visible.repeat(2, 1, 1, 1)
    for row, (left, right) in zip(visible, cuts or [], strict=False):
        row[..., :left] = row[..., max(kv_len - right, 0) :] = False
    seeing = visible.any(-1)
    if seeing.any():
        assert torch.equal(mask_values(mask_structure(visible), visible)[seeing], visible[seeing])


def test_a_float_mask_hides_scores_as_the_model_did():
    least = torch.finfo(torch.float32).min
    mask = torch.zeros(12, 12).masked_fill(~WINDOW, least)
    assert mask_structure(mask) == Mask(-3, 0, finite=True)
    assert torch.equal(mask_values(mask_structure(mask), torch.randn(12, 12)), mask)


def test_a_rebuilt_call_has_the_models_mask():
    signature = only(recorded(attend, WINDOW), ATTENTION)
    assert [again.mask for again in recorded_again(signature)] == ["causal window 4"]


@pytest.mark.parametrize("sizes", [[2] * 256, [0, 37, 1, 0, 10]])
def test_groups_are_rebuilt_with_their_spread(sizes):
    offsets = torch.tensor(sizes).cumsum(0).int()
    x, experts = torch.ones(sum(sizes), 8).bfloat16(), torch.ones(len(sizes), 8, 8).bfloat16()
    signature = only(recorded(torch._grouped_mm, x, experts, offsets), "aten._grouped_mm.default")
    [again] = recorded_again(Signature.parse(signature.op, signature.to_json()))
    assert again.arguments["offs"].groups == tuple(sorted(sizes, reverse=True))
