"""The stand-ins for torchbench's data, configs and weights. None needs a checkout."""

import csv
import json
import pickle
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shapelog._util.errors import ShapeLogError
from shapelog.capture.recorder import Recorder
from shapelog.collect.suites import Request
from shapelog.collect.suites.torchbench import (
    datasets,
    detectors,
    diffusion,
    find_detectron2,
    inputs,
    patches,
)
from shapelog.collect.suites.torchbench.context import Context
from shapelog.collect.suites.torchbench.quirks import QUIRKS, Quirks, quirks_of

Image = pytest.importorskip("PIL.Image", reason="needs the vision extra")
torchvision = pytest.importorskip("torchvision", reason="needs the vision extra")


def context_for(model, mode="eval", **options):
    request = Request(model=model, mode=mode, **options)
    return Context(request=request, device="cpu", package=Path("torchbenchmark").absolute())


def size_of(path):
    with Image.open(path) as image:
        return image.size


def test_each_model_finds_its_own_row():
    for name, row in QUIRKS.items():
        assert quirks_of(name) is row
    assert quirks_of("detectron2_maskrcnn") is QUIRKS["detectron2_*"]
    assert quirks_of("resnet50") == Quirks()


@pytest.mark.parametrize(
    ("model", "caveats"),
    [
        ("drq", {"data"}),
        ("sam", {"data", "weights"}),
        ("tacotron2", {"data", "sizes"}),
        ("detectron2_maskrcnn", {"data", "sizes", "weights"}),
    ],
)
def test_only_missing_files_are_made_and_they_are_labelled(model, caveats):
    first, second = context_for(model, batch_size=2), context_for(model, batch_size=2)
    quirks_of(model).generate_missing(first)
    quirks_of(model).generate_missing(second)
    assert (first.caveats, second.caveats) == (caveats, set())


def test_slow_motion_has_a_clip_for_each_example(tmp_path):
    inputs.slow_motion_clips(tmp_path, 2)
    clips = [sorted(clip.iterdir()) for clip in (tmp_path / "dataset/train").iterdir()]
    assert [len(frames) for frames in clips] == [12, 12]
    assert size_of(clips[0][0]) == (640, 360)


def test_omniglot_tasks_hold_each_class_equally(tmp_path):
    inputs.omniglot_tasks(tmp_path / "batch.pt", 1)
    examples, labels, queries, answers = torch.load(tmp_path / "batch.pt", weights_only=False)
    assert (examples.shape, queries.shape) == ((32, 5, 1, 28, 28), (32, 75, 1, 28, 28))
    assert np.bincount(labels[0]).tolist() == [1] * 5
    assert np.bincount(answers[0]).tolist() == [15] * 5


def test_an_observation_is_three_stacked_frames(tmp_path):
    inputs.observation(tmp_path / "obs.pkl", 1)
    frames = pickle.loads((tmp_path / "obs.pkl").read_bytes())
    assert (frames.shape, frames.dtype) == ((9, 84, 84), np.uint8)


def test_faces_fill_a_batch_after_three_are_held_back(tmp_path):
    inputs.faces(tmp_path, 5)
    count, header, *rows = (tmp_path / "data/celeba/list_attr_celeba.txt").read_text().splitlines()
    assert int(count) == len(rows) == 8
    name, *attributes = rows[0].split()
    assert len(attributes) == len(header.split())
    assert size_of(tmp_path / "data/celeba/images" / name) == (178, 218)


def test_unpaired_images_cover_both_domains(tmp_path):
    inputs.unpaired_images(tmp_path, 1)
    sizes = {path.parent.name: size_of(path) for path in tmp_path.rglob("*.jpg")}
    assert sizes == dict.fromkeys(["trainA", "trainB", "testA", "testB"], (256, 256))


def test_matting_rows_name_frames_and_a_mask_with_a_person(tmp_path):
    inputs.matting_frames(tmp_path, 3)
    text = (tmp_path / "Video_data_train.csv").read_text().format(scriptdir=tmp_path)
    _, *rows = csv.reader(text.splitlines(), delimiter=";")
    assert len(rows) == 3 and [size_of(path) for path in rows[0]] == [(640, 640)] * 8
    with Image.open(rows[0][2]) as mask:
        assert mask.getbbox() == (240, 240, 400, 400)


def test_every_listed_square_has_a_label(tmp_path):
    inputs.labelled_squares(tmp_path, 3)
    settings = dict(line.split("=") for line in (tmp_path / "coco128.data").read_text().split())
    assert len(Path(settings["names"]).read_text().split()) == int(settings["classes"])
    images = [Path(line) for line in Path(settings["train"]).read_text().splitlines()]
    assert [size_of(image) for image in images] == [(416, 416)] * 3
    assert {path.stem for path in (tmp_path / "labels").iterdir()} == {p.stem for p in images}


@pytest.mark.parametrize("count", [1, 100])
def test_coco_annotations_describe_their_images(tmp_path, count):
    datasets.coco(tmp_path, count)
    coco = json.loads((tmp_path / "coco/annotations/instances_val2017_100.json").read_text())
    categories = {category["id"]: category["name"] for category in coco["categories"]}
    assert (len(categories), categories[1], categories[90]) == (80, "person", "toothbrush")
    sizes = {}
    for image in coco["images"]:
        sizes[image["id"]] = size_of(tmp_path / "coco/val2017" / image["file_name"])
        assert sizes[image["id"]] == (image["width"], image["height"])
    assert len(sizes) == count and sizes[1] == (640, 427)
    assert len({found["id"] for found in coco["annotations"]}) == 7 * count
    for found in coco["annotations"]:
        left, top, width, height = found["bbox"]
        image_width, image_height = sizes[found["image_id"]]
        assert 0 <= left < left + width <= image_width and 0 <= top < top + height <= image_height
        assert found["category_id"] in categories


def test_aishell_gives_the_batch_of_the_real_data(tmp_path):
    datasets.aishell(tmp_path, 1)
    symbols = (tmp_path / "input_data/lang_1char/train_chars.txt").read_text().splitlines()
    assert len(symbols) == 1014 and symbols[1:3] == ["<sos> 1", "<eos> 2"]
    utterances = json.loads((tmp_path / "input_data/train/data.json").read_text())["utts"].values()
    frames, characters = [], []
    for utterance in utterances:
        (sound,), (text,) = utterance["input"], utterance["output"]
        _, *rows = (tmp_path / sound["feat"]).read_text().removesuffix(" ]\n").splitlines()
        assert list(np.loadtxt(rows).shape) == sound["shape"]
        tokens = [int(token) for token in text["tokenid"].split()]
        assert min(tokens) > 2 and max(tokens) < 1014
        frames.append(len(rows))
        characters.append(len(tokens))
    assert (len(frames), max(frames), max(characters)) == (10, 612, 21)


def test_lj_speech_has_the_real_lengths(tmp_path):
    folder, model = tmp_path / "data/.data/tacotron2-minimal", tmp_path / "models/tacotron2"
    model.mkdir(parents=True)
    datasets.lj_speech(folder, 64)
    seconds, characters = [], []
    for line in (folder / "filelists/ljs_audio_text_train_filelist.txt").read_text().splitlines():
        name, text = line.split("|")
        with wave.open(str(model / name)) as clip:
            assert clip.getframerate() == 22050
            seconds.append(clip.getnframes() / 22050)
        characters.append(len(text))
    assert len(seconds) == 64
    found = min(seconds), np.mean(seconds), max(seconds)
    assert found == pytest.approx((1.11, 6.57, 10.10), rel=0.01)
    assert np.mean(characters) == pytest.approx(1_308_678 / 13_100, rel=0.01)


def test_clip_inputs_stand_in_only_offline():
    module, context = SimpleNamespace(), context_for("hf_clip")
    for patch in (patches.stand_in_for_clip_processor, patches.stand_in_for_clip_tokenizer):
        patch(module, context_for("hf_clip", download=True))
        assert vars(module) == {}
    patches.stand_in_for_clip_processor(module, context)
    patches.stand_in_for_clip_tokenizer(module, context)
    batch = module.CLIPProcessor.from_pretrained("clip")(["the dog is here"] * 2, [None] * 2)
    assert (batch["input_ids"].shape, batch["pixel_values"].shape) == ((2, 6), (2, 3, 224, 224))
    assert size_of(module.requests.get("photo").raw) == (640, 480)
    assert module.CLIPTextTransform()(["pizza", "dog"]).shape == (2, 77)
    assert context.caveats == {"data"}


def test_stable_diffusion_has_the_published_parameter_counts():
    pytest.importorskip("diffusers", reason="needs the torchbench extra")
    with torch.device("meta"):
        counts = {name: part.num_parameters() for name, part in diffusion.networks().items()}
    assert counts == {"text_encoder": 340_387_840, "unet": 865_910_724, "vae": 83_653_863}


def test_a_prompt_is_padded_to_77_tokens(tmp_path):
    tokenizer = diffusion.letter_tokenizer(tmp_path / "tokenizer")
    assert len(tokenizer("a horse on mars", padding="max_length").input_ids) == 77


def silent_detector():
    """A small Mask R-CNN that, like an untrained one, takes everything for background."""
    detection = torchvision.models.detection
    backbone = torch.nn.Conv2d(3, 4, 8, stride=8)
    backbone.out_channels = 4
    model = detection.MaskRCNN(
        backbone,
        min_size=256,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32, 64),), ((0.5, 1, 2),)),
        box_head=detection.faster_rcnn.TwoMLPHead(4 * 7 * 7, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 91),
        mask_head=torch.nn.Conv2d(4, 4, 1),
        mask_predictor=torch.nn.Conv2d(4, 91, 1),
        rpn_pre_nms_top_n_test=2000,
    )
    model.roi_heads.box_predictor.cls_score.bias.data[0] = 100
    return model


def boxes_seen(model, mode):
    """How many boxes the box head and the mask head get, and the ops that were recorded."""
    seen = []
    for head in (model.roi_heads.box_head, model.roi_heads.mask_head):
        head.register_forward_pre_hook(lambda _, given: seen.append(len(given[0])))
    target = {
        "boxes": torch.tensor([[10.0, 10, 60, 90]]),
        "labels": torch.tensor([3]),
        "masks": torch.ones(1, 256, 256, dtype=torch.uint8),
    }
    image = torch.rand(3, 256, 256)
    with Recorder() as recorder:
        result = model.train(mode == "train")([image], [target] if mode == "train" else None)
        if mode == "train":
            sum(result.values()).backward()
    return seen, set(recorder.logs)


@pytest.mark.parametrize(("mode", "caps"), [("eval", [1000, 100]), ("train", [512, 128])])
def test_an_untrained_detector_fills_its_heads(mode, caps):
    plain, _ = boxes_seen(silent_detector(), mode)
    assert plain[1] < caps[1]
    model, context = silent_detector(), context_for("vision_maskrcnn", mode)
    context.caveats.add("weights")
    detectors.fill_heads_if_untrained(SimpleNamespace(model=model), context)
    filled, ops = boxes_seen(model, mode)
    assert filled == caps and "proposals" in context.caveats
    assert "torchvision.nms.default" in ops
    assert not ops & {"aten.normal_.default", "aten.exponential_.default"}


def test_a_trained_detector_is_left_alone():
    model, context = silent_detector(), context_for("vision_maskrcnn")
    detectors.fill_heads_if_untrained(SimpleNamespace(model=model), context)
    assert boxes_seen(model, "eval")[0][1] == 0 and not context.caveats


def test_detectron2_is_taken_from_the_flag_or_the_variable(tmp_path, monkeypatch):
    monkeypatch.delenv("DETECTRON2_DIR", raising=False)
    assert find_detectron2() is None
    monkeypatch.setenv("DETECTRON2_DIR", str(tmp_path))
    with pytest.raises(ShapeLogError, match=r"point \$DETECTRON2_DIR at a checkout"):
        find_detectron2()
    for folder in ("detectron2/model_zoo", "configs"):
        (tmp_path / folder).mkdir(parents=True)
    assert find_detectron2() == tmp_path.resolve()
    with pytest.raises(ShapeLogError, match="point --detectron2 at a checkout"):
        find_detectron2(tmp_path / "configs")
