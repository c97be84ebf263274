"""Calls as problems for other tools, and a folder of answers to them."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from shapelog import ShapeLog


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.up = nn.Embedding(50, 32), nn.Linear(32, 96, bias=False)

    def forward(self, tokens):
        parts = self.up(self.table(tokens)).view(2, 24, 3, 4, 8).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*parts, is_causal=True)


@pytest.fixture
def export(cli):
    block, tokens = Block(), torch.randint(50, (2, 24))
    with torch.no_grad(), ShapeLog("block.parquet", regions=Block):
        block(tokens)

    def run(kind, *flags, ops="mm,embedding,sdpa,region"):
        done = cli("export", ops, "--logs=block.parquet", f"--format={kind}", "--out=out", *flags)
        assert done.status == 0, done.err
        return json.loads(Path("out/manifest.json").read_text())

    return run


def loaded(source):
    exec(source, names := {})
    return names


def random_inputs(definition):
    sizes = {name: axis["value"] for name, axis in definition["axes"].items()}
    specs = definition["inputs"].items()
    return sizes, {name: torch.randn([sizes[a] for a in spec["shape"]]) for name, spec in specs}


def assert_runs(definition, inputs, sizes):
    result = loaded(definition["reference"])["run"](*inputs.values())
    [output] = definition["outputs"].values()
    assert list(result.shape) == [sizes[axis] for axis in output["shape"]]
    assert result.isfinite().all() and str(result.dtype) == f"torch.{output['dtype']}"


def test_the_manifest_gives_shares_of_the_whole_step(export):
    shares = {row["op"]: row["share_of_step"] for row in export("kernelbench")}
    whole = shares.pop("region.Block")
    assert whole == pytest.approx(1) == sum(shares.values())
    [alone] = export("kernelbench", ops="mm")
    assert alone["share_of_step"] == shares["aten.mm.default"] < 1


def test_cover_keeps_the_fewest_problems(export):
    rows = export("kernelbench", ops="all")
    assert len(export("kernelbench", f"--cover={rows[0]['share_of_step'] + 1e-6}", ops="all")) == 2


def test_flashinfer_definitions_run_on_their_workloads(export):
    rows = export("flashinfer")
    for row in rows:
        definition = json.loads(Path("out", row["file"]).read_text())
        [trace] = Path("out/workloads").rglob(f"{definition['name']}.jsonl")
        sizes, inputs = random_inputs(definition)
        for name, given in json.loads(trace.read_text())["workload"]["inputs"].items():
            if given["type"] == "safetensors":
                inputs[name] = safetensors.torch.load_file(Path("out", given["path"]))[name]
        assert_runs(definition, inputs, sizes)
    assert len(rows) == 4


def test_sol_execbench_definitions_run_on_their_inputs(export):
    rows = export("sol-execbench")
    for row in rows:
        definition = json.loads(Path("out", row["file"]).read_text())
        sizes, inputs = random_inputs(definition)
        if entry := definition.get("custom_inputs_entrypoint"):
            shapes = [tensor.shape for tensor in inputs.values()]
            inputs = loaded(definition["reference"])[entry]({}, "cpu")
            assert [tensor.shape for tensor in inputs.values()] == shapes
        assert_runs(definition, inputs, sizes)
    assert len(rows) == 4


def test_a_folder_of_answers_is_judged_problem_by_problem(export, cli):
    Path("answers").mkdir()
    for row in export("kernelbench"):
        source = Path("out", row["file"]).read_text().replace("class Model(", "class ModelNew(")
        if "attention" in row["op"]:
            source = source.replace("is_causal=True", "is_causal=False")
        if row["op"] != "aten.mm.default":
            Path("answers", row["file"]).write_text(source)
    flags = "--logs=block.parquet", "--impl=answers", "--check-only", "--in-process", "--json"
    rows = cli("replay", "mm,embedding,sdpa,region", *flags).rows
    statuses = {row["op"].split(".")[1][:9]: row["status"] for row in rows if row["position"]}
    assert statuses == {"Block": "ok", "embedding": "ok", "_scaled_d": "wrong", "mm": "skipped"}
