import dataclasses

import logs_by_hand
import pytest
from logs_by_hand import attention, mm, relu, write

import shapelog

KEPT = {mm(64, 64, 64): 2}


def test_added_removed_and_recounted_by_time(cli):
    gone, more, new = relu(8), mm(4096, 4096, 4096), mm(8192, 8192, 8192)
    write("old", KEPT | {gone: 5, more: 1})
    write("new", KEPT | {more: 2, new: 1})
    found = cli("diff", "old", "new", "--json")
    keys = ("id", "change", "old_count", "new_count", "paired_with")
    assert [tuple(map(row.get, keys)) for row in found.rows] == [
        (new.id, "added", 0, 1, None),
        (more.id, "count", 1, 2, None),
        (gone.id, "removed", 5, 0, None),
    ]
    assert found.status == 0 and cli("diff", "old", "new", "--exit-code").status == 1
    assert shapelog.diff("old", "new").to_dict("records") == found.rows
    assert shapelog.diff("old", "new", ops="relu")["id"].tolist() == [gone.id]


def test_equal_logs_pass_the_gate(cli):
    write("old", KEPT), write("new", KEPT, model="renamed", card="a100")
    found = cli("diff", "old", "new", "--exit-code")
    assert found.status == 0 and "same calls" in found.out
    frame = shapelog.diff("old", "new")
    assert frame.empty and "paired_with" in frame
    cli("diff", "old", "absent", "--exit-code").refused("absent")
    cli("diff", "old", "new", "--ops", "nm").refused("mm")


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        (attention(512, 512), attention(512, 512, "cudnn"), "backend"),
        (mm(512, 512, 512), mm(512, 512, 512, transposed=True), "layout"),
        (attention(512, 512), attention(512, 512, "cudnn", is_causal=True), None),
        (mm(512, 512, 512), mm(512, 512, 256), None),
    ],
)
def test_the_same_work_done_another_way_is_one_line(cli, before, after, kind):
    write("old", KEPT | {before: 3}), write("new", KEPT | {after: 3})
    pairs = {row["id"]: row["paired_with"] for row in cli("diff", "old", "new", "--json").rows}
    assert pairs == {before.id: kind and after.id, after.id: kind and before.id}
    lines = [line.split() for line in cli("diff", "old", "new").out.splitlines()]
    kinds = [words[1] for words in lines if words[0] in (before.id[:8], after.id[:8])]
    assert sorted(kinds) == ([kind] if kind else ["added", "removed"])


def test_no_total_rests_on_unpriced_calls(cli):
    product = logs_by_hand.mm(4096, 4096, 4096)
    launch = dataclasses.replace(product, op="triton.matmul", outputs=())
    logs_by_hand.write("old", {product: 1}), logs_by_hand.write("new", {launch: 1})
    assert "no total" in " ".join(cli("diff", "old", "new").out.split())
    assert cli("estimate", "--logs", "new", "--json").rows[0]["unpriced"] == ["triton.matmul"]
