"""Where a comparison says that a result is off."""

import pytest
import torch

from shapelog.bench.correctness.closeness import Expected
from shapelog.bench.correctness.tolerance import Tolerance

TOLERANCE = Tolerance(relative=1e-3, floor=1e-6, stored=0, bias=None, input_move=0)


@pytest.mark.parametrize(
    ("shape", "index"), [((40,), [17]), ((3, 1, 5, 16), [2, 0, 3, 9]), ((6, 5, 2), [4, 1, 1])]
)
def test_a_wrong_element_is_named_by_its_index(shape, index):
    found = torch.ones(shape)
    found[tuple(index)] = 2
    assert (
        Expected(torch.ones(shape), TOLERANCE, huge=1e30).excess(found).part == f"element {index}"
    )
