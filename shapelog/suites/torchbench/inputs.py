"""Generated inputs, for the models whose code fixes their shapes whatever the data.

Each row names what the model looks for, relative to `torchbenchmark/`, and how to make it.
"""

import pickle
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

Maker = Callable[[Path, int], None]  # the path to make, and the batch size


def _image(path: Path, width: int, height: int) -> None:
    from PIL import Image

    path.parent.mkdir(parents=True, exist_ok=True)
    Image.linear_gradient("L").resize((width, height)).convert("RGB").save(path)


def _slow_motion_clips(folder: Path, batch_size: int) -> None:
    for clip in range(batch_size):
        for frame in range(12):
            _image(folder / f"dataset/train/{clip}/{frame:02}.jpg", 640, 360)


def _omniglot_tasks(path: Path, _: int) -> None:
    """32 five-way tasks of 1 example and 15 queries a class: the setting of torchbench's `maml`."""
    arrays = []
    for size in (5, 75):
        labels = np.tile(np.arange(5, dtype=np.int64), (32, size // 5))
        arrays += [np.random.default_rng(0).random((32, size, 1, 28, 28), np.float32), labels]
    torch.save(tuple(arrays), path)


def _observation(path: Path, _: int) -> None:
    path.write_bytes(pickle.dumps(np.zeros((9, 84, 84), np.uint8)))


def _faces(folder: Path, batch_size: int) -> None:
    _image(folder / "data/celeba/images/face.jpg", 178, 218)
    rows = ["face.jpg 1 -1 -1 1 1"] * (batch_size + 3)  # it holds three back
    lines = [str(len(rows)), "Black_Hair Blond_Hair Brown_Hair Male Young", *rows]
    (folder / "data/celeba/list_attr_celeba.txt").write_text("\n".join(lines))


def _unpaired_images(folder: Path, _: int) -> None:
    for split in ("trainA", "trainB", "testA", "testB"):
        _image(folder / f"datasets/horse2zebra/{split}/0.jpg", 256, 256)


def _matting_frames(folder: Path, batch_size: int) -> None:
    from PIL import Image

    _image(folder / "frame.png", 640, 640)
    person = Image.new("L", (640, 640))
    person.paste(255, (240, 240, 400, 400))
    person.save(folder / "mask.png")
    row = ";".join(f"{{scriptdir}}/{'mask' if column == 2 else 'frame'}.png" for column in range(8))
    (folder / "Video_data_train.csv").write_text(
        "\n".join(["a;b;c;d;e;f;g;h", *[row] * batch_size])
    )


def _labelled_squares(folder: Path, batch_size: int) -> None:
    images = [folder / f"images/{index}.jpg" for index in range(batch_size)]
    (folder / "labels").mkdir(parents=True)
    for image in images:
        _image(image, 416, 416)
        (folder / f"labels/{image.stem}.txt").write_text("0 0.5 0.5 0.3 0.3\n")
    (folder / "coco.names").write_text("\n".join(f"class{index}" for index in range(80)))
    listing = folder / "coco128.txt"
    listing.write_text("\n".join(map(str, images)))
    settings = f"classes=80\ntrain={listing}\nvalid={listing}\nnames={folder}/coco.names\n"
    (folder / "coco128.data").write_text(settings)


def _empty_checkpoint(path: Path, _: int) -> None:
    """`offline` reads an empty file as random weights."""
    path.touch()


def stand_in_for_clip_inputs(module: Any) -> None:
    """hf_clip downloads a photo, which it crops to 224 pixels, and a tokenizer for four words."""

    def process(text: list[str], images: list, **_: Any) -> dict[str, torch.Tensor]:
        tokens = torch.randint(1000, (len(text), len(text[0].split()) + 2))
        pixels = torch.randn(len(images), 3, 224, 224)
        return {
            "input_ids": tokens,
            "attention_mask": torch.ones_like(tokens),
            "pixel_values": pixels,
        }

    _image(photo := Path("photo.jpg"), 640, 480)
    module.requests = SimpleNamespace(get=lambda *_, **__: SimpleNamespace(raw=photo))
    module.CLIPProcessor = SimpleNamespace(from_pretrained=lambda _: process)


_OMNIGLOT: dict[str, Maker] = {"models/maml_omniglot/batch.pt": _omniglot_tasks}
_GENERATED: dict[str, dict[str, Maker]] = {
    "Background_Matting": {"data/.data/Background_Matting_inputs": _matting_frames},
    "Super_SloMo": {"data/.data/Super_SloMo_inputs": _slow_motion_clips},
    "drq": {"models/drq/obs.pkl": _observation},
    "functorch_maml_omniglot": _OMNIGLOT,
    "maml_omniglot": _OMNIGLOT,
    "pytorch_CycleGAN_and_pix2pix": {
        "data/.data/pytorch_CycleGAN_and_pix2pix_inputs": _unpaired_images
    },
    "pytorch_stargan": {"data/.data/pytorch_stargan_inputs": _faces},
    "sam": {
        "data/.data/sam_inputs/truck.jpg": lambda path, _: _image(path, 1800, 1200),
        "models/sam/.data/sam_vit_h_4b8939.pth": _empty_checkpoint,
    },
    "yolov3": {"data/.data/coco128": _labelled_squares},
}
# Data that decides shapes, through image sizes or sequence lengths, cannot be made up.
_REQUIRED = {
    "detectron2_": "coco2017-minimal",
    "vision_maskrcnn": "coco2017-minimal",
    "timm_efficientdet": "coco2017-minimal",
    "speech_transformer": "speech_transformer_inputs",
    "tacotron2": "tacotron2-minimal",
}
_DEFAULT_BATCH = 16  # no less than any of these models' own


def generate_missing(package: Path, model: str, batch_size: int | None) -> set[str]:
    """Make what the model needs and the mirror lacks. Gives the caveats that this brings."""
    caveats = set()
    for name, make in _GENERATED.get(model, {}).items():
        path = package / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            default = {"Background_Matting": 4, "Super_SloMo": 6}.get(model, _DEFAULT_BATCH)
            make(path, batch_size or default)
            caveats.add("data")
    return caveats


def missing_data(package: Path, model: str) -> str | None:
    needed = (name for prefix, name in _REQUIRED.items() if model.startswith(prefix))
    return next((name for name in needed if not (package / "data/.data" / name).exists()), None)
