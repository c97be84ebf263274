"""Makers of input files, for the models whose code fixes their shapes whatever the data.

Each takes the path to make and the batch size.
"""

import pickle
from pathlib import Path

import numpy as np
import torch


def save_image(path: Path, width: int, height: int) -> None:
    from PIL import Image

    path.parent.mkdir(parents=True, exist_ok=True)
    Image.linear_gradient("L").resize((width, height)).convert("RGB").save(path)


def slow_motion_clips(folder: Path, batch_size: int) -> None:
    for clip in range(batch_size):
        for frame in range(12):
            save_image(folder / f"dataset/train/{clip}/{frame:02}.jpg", 640, 360)


def omniglot_tasks(path: Path, _: int) -> None:
    """32 five-way tasks of 1 example and 15 queries a class: the setting of torchbench's `maml`."""
    arrays = []
    for size in (5, 75):
        labels = np.tile(np.arange(5, dtype=np.int64), (32, size // 5))
        arrays += [np.random.default_rng(0).random((32, size, 1, 28, 28), np.float32), labels]
    torch.save(tuple(arrays), path)


def observation(path: Path, _: int) -> None:
    path.write_bytes(pickle.dumps(np.zeros((9, 84, 84), np.uint8)))


def faces(folder: Path, batch_size: int) -> None:
    save_image(folder / "data/celeba/images/face.jpg", 178, 218)
    rows = ["face.jpg 1 -1 -1 1 1"] * (batch_size + 3)  # it holds three back
    lines = [str(len(rows)), "Black_Hair Blond_Hair Brown_Hair Male Young", *rows]
    (folder / "data/celeba/list_attr_celeba.txt").write_text("\n".join(lines))


def unpaired_images(folder: Path, _: int) -> None:
    for split in ("trainA", "trainB", "testA", "testB"):
        save_image(folder / f"datasets/horse2zebra/{split}/0.jpg", 256, 256)


def matting_frames(folder: Path, batch_size: int) -> None:
    from PIL import Image

    save_image(folder / "frame.png", 640, 640)
    person = Image.new("L", (640, 640))
    person.paste(255, (240, 240, 400, 400))
    person.save(folder / "mask.png")
    columns = ["frame", "frame", "mask", *["frame"] * 5]
    row = ";".join(f"{{scriptdir}}/{name}.png" for name in columns)
    lines = ["a;b;c;d;e;f;g;h", *[row] * batch_size]
    (folder / "Video_data_train.csv").write_text("\n".join(lines))


def labelled_squares(folder: Path, batch_size: int) -> None:
    images = [folder / f"images/{index}.jpg" for index in range(batch_size)]
    (folder / "labels").mkdir(parents=True)
    for image in images:
        save_image(image, 416, 416)
        (folder / f"labels/{image.stem}.txt").write_text("0 0.5 0.5 0.3 0.3\n")
    (folder / "coco.names").write_text("\n".join(f"class{index}" for index in range(80)))
    listing = folder / "coco128.txt"
    listing.write_text("\n".join(map(str, images)))
    settings = f"classes=80\ntrain={listing}\nvalid={listing}\nnames={folder}/coco.names\n"
    (folder / "coco128.data").write_text(settings)


def truck_photo(path: Path, _: int) -> None:
    save_image(path, 1800, 1200)


def photo(path: Path, _: int) -> None:
    """CLIP crops any photo to 224 pixels."""
    save_image(path, 640, 480)


def empty_checkpoint(path: Path, _: int) -> None:
    """`offline` reads an empty file as random weights."""
    path.touch()


def empty_detectron2_checkpoint(path: Path, _: int) -> None:
    """detectron2 keeps the weights that a checkpoint lacks as they were made."""
    path.write_bytes(pickle.dumps({"model": {}, "__author__": "shapelog"}))
