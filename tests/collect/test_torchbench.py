"""The stand-ins inside a harvest: on small checkouts of our own, and on the real ones if named."""

import importlib.util
import os
from collections import Counter

import pytest
from fake_torchbench import add_model, make_checkout
from helpers import files_in, shapelog_json

import shapelog
from shapelog.collect.suites import Request
from shapelog.collect.suites.torchbench import adapter

CHECKOUT = os.environ.get("TORCHBENCH_DIR")
HAS_DETECTRON2 = os.environ.get("DETECTRON2_DIR") or importlib.util.find_spec("detectron2")
needs_checkout = pytest.mark.skipif(not CHECKOUT, reason="needs TORCHBENCH_DIR")
needs_detectron2 = pytest.mark.skipif(not HAS_DETECTRON2, reason="needs DETECTRON2_DIR")

READS_ITS_FILES = """
    def set_up(self):
        import detectron2
        zoo = Path(detectron2.__file__).with_name("model_zoo")
        assert (zoo / "configs/base.yaml").read_text() == "sizes"
        assert Path(__file__).with_name(".data").joinpath("detectron2_small.pkl").exists()
"""


@pytest.mark.process
def test_detectron2_comes_from_a_checkout_that_stays_unchanged(cli, tmp_path, monkeypatch):
    pytest.importorskip("torchvision", reason="needs the vision extra")
    checkout, detectron2 = make_checkout(tmp_path / "benchmark"), tmp_path / "detectron2 é"
    add_model(checkout, "detectron2_small", READS_ITS_FILES)
    for folder in ("detectron2/model_zoo", "configs"):
        (detectron2 / folder).mkdir(parents=True)
    (detectron2 / "detectron2/__init__.py").touch()
    (detectron2 / "configs/base.yaml").write_text("sizes")
    before = files_in(detectron2)
    command = ["harvest", "--models", "detectron2_small", "--torchbench", checkout]
    command += ["--device", "cpu", "--mode", "eval", "--dtype", "fp32", "--json"]

    monkeypatch.delenv("DETECTRON2_DIR", raising=False)
    if not importlib.util.find_spec("detectron2"):
        (skipped,) = cli(*command).rows
        assert skipped["status"] == "skipped" and "$DETECTRON2_DIR" in skipped["fail_reason"]
    monkeypatch.setenv("DETECTRON2_DIR", str(detectron2))
    (run,) = cli(*command).rows
    assert (run["status"], run["caveats"]) == ("ok", ["data", "proposals", "sizes", "weights"])
    assert files_in(detectron2) == before


def test_an_error_that_is_its_own_cause_passes_through():
    error = ValueError("no good")
    request = Request(model="plain", mode="eval")
    with pytest.raises(ValueError, match="no good"), adapter._explained(request):
        raise error from error


def harvest(model, mode):
    flags = "--torchbench", CHECKOUT, "--device", "sim", "--mode", mode
    (run,) = shapelog_json("harvest", "--models", model, *flags)
    assert run["status"] == "ok" and run["precision"] in ("bf16", "amp"), run
    return run


@needs_checkout
@pytest.mark.process
@pytest.mark.simulated_gpu
class TestTheRealCheckout:
    @pytest.mark.parametrize(("mode", "caps"), [("eval", (1000, 100)), ("train", (512, 128))])
    @pytest.mark.parametrize(
        "model",
        ["vision_maskrcnn", pytest.param("detectron2_maskrcnn_r_50_fpn", marks=needs_detectron2)],
    )
    def test_heads_see_their_caps(self, model, mode, caps):
        assert "proposals" in harvest(model, mode)["caveats"]
        boxes = Counter()
        for signature, count in shapelog.open_logs()["torchvision.roi_align.default"].items():
            arguments = signature.arguments
            boxes[arguments["pooled_height"]] += count * arguments["rois"].shape[0]
        assert (boxes[7], boxes[14]) == caps

    def test_speech_has_the_products_of_a_real_gpus_log(self):
        assert "sizes" in harvest("speech_transformer", "train")["caveats"]
        products = shapelog.load(op="gemm")[["m", "n", "k"]].to_numpy().tolist()
        assert [2040, 512, 320] in products and [220, 1014, 512] in products

    @pytest.mark.parametrize("model", ["simple_gpt", "simple_gpt_tp_manual"])
    def test_a_rank_holds_an_eighth_of_each_layer(self, model):
        assert "group" in harvest(model, "eval")["caveats"]
        assert [10, 11008 // 8, 4096] in shapelog.load(op="gemm")[["m", "n", "k"]].values.tolist()
        assert any("all_reduce" in op for op in shapelog.open_logs())

    @pytest.mark.parametrize("model", ["dcgan", "opacus_cifar10", "torch_multimodal_clip"])
    def test_trains_in_bf16(self, model):
        harvest(model, "train")
        assert "backward" in set(shapelog.load(op="conv").phase)
