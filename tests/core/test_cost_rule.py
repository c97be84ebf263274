from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import products, saved

import shapelog
from shapelog.core.ops import user_rules


@torch.library.custom_op("costed::mix", mutates_args=())
def mix(x: torch.Tensor, rounds: int) -> torch.Tensor:
    return x * rounds


def mix_cost(x, rounds):
    return {"flops": np.prod(x.shape) * rounds, "m": x.shape[0], "rounds": rounds}


@pytest.fixture(autouse=True)
def rules(monkeypatch):
    """Those of this process. Clearing them stands for another process."""
    monkeypatch.setattr(user_rules, "_RULES", [])
    return user_rules._RULES


def log(dtype=torch.float32):
    x = torch.ones(2, 5, dtype=dtype)
    return saved("mix.parquet", lambda: (mix(x, 3), mix(x, 7), x.neg()))


@pytest.mark.parametrize("op", ["costed::mix", torch.ops.costed.mix, mix], ids=str)
def test_a_rule_is_stored_and_outlives_its_process(cli, rules, op):
    shapelog.cost_rule(op)(mix_cost)
    stored = pd.read_parquet(log())
    rules.clear()
    assert stored[["flops", "m", "bytes"]][:2].to_numpy().tolist() == [[30, 2, 80], [70, 2, 80]]
    stored.to_parquet("resaved.parquet")  # which has no stamp, and so is derived again
    for path in ("mix.parquet", "resaved.parquet"):
        assert list(shapelog.load(path, op="mix").rounds) == [3, 7]
        [row] = cli("show", "all", "--logs", path, "--where", "rounds>3", "--json").rows
        assert (row["flops"], row["m"], row["rounds"]) == (70, 2, 7)


def test_a_rule_applies_to_a_log_that_was_written_without_it():
    before = Path(log()).read_bytes()
    shapelog.cost_rule("costed::mix")(mix_cost)
    assert shapelog.load("mix.parquet").flops.fillna(0).tolist() == [30, 70, 0]
    assert Path("mix.parquet").read_bytes() == before


def test_the_command_line_imports_rules(cli):
    log()
    source = "import shapelog\nprint('hello')\n"
    source += "shapelog.cost_rule('costed::mix')(lambda **args: {'flops': args['rounds']})\n"
    Path("rules.py").write_text(source)
    flags = "--logs", "mix.parquet", "--import", "rules.py"
    assert [r["flops"] for r in cli("show", "mix", "--by", "flops", *flags, "--json").rows] == [
        7,
        3,
    ]
    cli("export", "mix", "--format", "csv", "--out", "rules.py", *flags).refused("would be lost")


def test_a_rule_changes_only_what_it_returns(cli):
    shapelog.cost_rule("aten::mm")(lambda self: {"bytes": self.numel * 1.0, "count": 99})
    [row] = cli("show", "mm", "--logs", products("mm.parquet", (2, 3, 4, 1)), "--json").rows
    assert (row["bytes"], row["flops"], row["k"], row["count"]) == (6, 48, 3, 1)


@pytest.mark.parametrize(
    "rule", [lambda x: 1 / 0, lambda y: {}, lambda: 5, lambda: {"flops": "many"}, lambda: {"m": -1}]
)
def test_a_failing_rule_warns_and_the_log_is_kept(rule):
    shapelog.cost_rule("costed::mix")(rule)
    with pytest.warns(UserWarning, match="cost rule for costed.mix.default failed"):
        stored = pd.read_parquet(log())
    assert len(stored) == 3 and stored.flops.isna().all()


def test_a_rule_needs_an_op():
    with pytest.raises(shapelog.ShapeLogError, match="needs an op"):
        shapelog.cost_rule(mix_cost)


def test_a_custom_ops_own_object_names_it_everywhere(monkeypatch):
    monkeypatch.setattr("shapelog.rebuild.inputs._USER_RULES", [])
    shapelog.input_rule(mix)(lambda args: args["x"].fill_(7))
    for named in (mix, [mix]):
        with shapelog.ShapeLog(specific_ops=named) as recorded:
            mix(torch.ones(2), 3)
        [arguments] = shapelog.construct_input(recorded.logs, mix, "cpu")
        assert arguments["x"].tolist() == [7, 7]
    with pytest.raises(shapelog.ShapeLogError, match="needs an op"):
        shapelog.input_rule(mix_cost)
