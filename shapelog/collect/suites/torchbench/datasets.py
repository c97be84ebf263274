"""Stand-ins for the data sets whose image sizes and sequence lengths decide a model's shapes.

Each takes the folder to make and the batch size. docs/torchbench.md names the source of each size.
"""

import json
import wave
from pathlib import Path
from typing import Any

import numpy as np

from shapelog.collect.suites.torchbench.inputs import save_image

_COCO_SIZES = ((640, 427), (612, 612), (443, 640), (640, 459))  # width and height
_OBJECTS_PER_IMAGE = 7

_AISHELL_UTTERANCES = 10
_AISHELL_LONGEST = 612  # frames of 10 ms
AISHELL_LONGEST_TEXT = 21  # characters
_AISHELL_VOCABULARY = 1014
_AISHELL_FILTERS = 80

_LJ_SECONDS = (1.11, 6.57, 10.10)  # shortest, mean and longest
_LJ_CHARACTERS_PER_SECOND = 15.2
_LJ_SAMPLE_RATE = 22050


def coco(folder: Path, batch_size: int) -> None:
    """One batch of images with rectangular objects, in the layout of `coco2017-minimal`."""
    from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

    # detectron2 insists on the real categories. Their ids have gaps, and 0 is the background.
    names = MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    categories = [
        {"id": number, "name": name}
        for number, name in enumerate(names)
        if number and name != "N/A"
    ]
    for width, height in _COCO_SIZES:
        save_image(folder / f"coco/val2017/{width}x{height}.jpg", width, height)

    random = np.random.default_rng(0)
    images: list[dict] = []
    objects: list[dict] = []
    for index in range(batch_size):
        width, height = _COCO_SIZES[index % len(_COCO_SIZES)]
        image = {"id": index + 1, "width": width, "height": height}
        images.append(image | {"file_name": f"{width}x{height}.jpg"})
        for _ in range(_OBJECTS_PER_IMAGE):
            category = categories[len(objects) % len(categories)]
            ids = {"id": len(objects) + 1, "image_id": image["id"], "category_id": category["id"]}
            objects.append(ids | _rectangle(random, width, height))
    annotations = {"info": {}, "images": images, "annotations": objects, "categories": categories}
    _save_json(folder / "coco/annotations/instances_val2017_100.json", annotations)


def _rectangle(random: np.random.Generator, image_width: int, image_height: int) -> dict[str, Any]:
    """From a twentieth to most of the image across, so that every level of a pyramid gets some."""
    share = np.exp(random.uniform(np.log(0.05), np.log(0.8)))
    width, height = int(share * image_width), int(share * image_height)
    left = int(random.integers(image_width - width))
    top = int(random.integers(image_height - height))
    right, bottom = left + width, top + height
    return {
        "bbox": [left, top, width, height],
        "area": width * height,
        "segmentation": [[left, top, right, top, right, bottom, left, bottom]],
        "iscrowd": 0,
    }


def aishell(folder: Path, _: int) -> None:
    """Filter banks and transcripts in ESPnet's layout, as in `speech_transformer_inputs`."""
    symbols = ["<unk>", "<sos>", "<eos>"]
    first_character = len(symbols)
    symbols += [f"c{number}" for number in range(first_character, _AISHELL_VOCABULARY)]
    dictionary = folder / "input_data/lang_1char/train_chars.txt"
    dictionary.parent.mkdir(parents=True)
    dictionary.write_text("".join(f"{symbol} {number}\n" for number, symbol in enumerate(symbols)))

    random = np.random.default_rng(0)
    utterances = {}
    for index, share in enumerate(np.linspace(1, 0.5, _AISHELL_UTTERANCES)):
        frames, characters = round(share * _AISHELL_LONGEST), round(share * AISHELL_LONGEST_TEXT)
        features = random.standard_normal((frames, _AISHELL_FILTERS), np.float32)
        _save_kaldi_matrix(folder / f"{index}.mat", features)
        tokens = random.integers(first_character, len(symbols), characters)
        utterances[f"utterance{index}"] = {
            "input": [{"feat": f"{index}.mat", "shape": features.shape}],
            "output": [
                {"tokenid": " ".join(map(str, tokens)), "shape": [characters, len(symbols)]}
            ],
        }
    for split in ("train", "dev", "test"):
        _save_json(folder / f"input_data/{split}/data.json", {"utts": utterances})


def _save_kaldi_matrix(path: Path, matrix: np.ndarray) -> None:
    """In Kaldi's text form."""
    rows = [" ".join(f"{value:.2f}" for value in row) for row in matrix.tolist()]
    path.write_text(" [\n" + "\n".join(rows) + " ]\n")


def lj_speech(folder: Path, batch_size: int) -> None:
    """One batch of silent clips with their texts, in the layout of `tacotron2-minimal`."""
    shortest, mean, longest = _LJ_SECONDS
    # Lengths fall from the longest to the shortest, along the curve that has the right mean.
    exponent = (longest - shortest) / (longest - mean) - 1
    lengths = longest - (longest - shortest) * np.linspace(0, 1, batch_size) ** exponent
    (folder / "filelists").mkdir(parents=True)
    lines = []
    for index, seconds in enumerate(lengths):
        with wave.open(str(folder / f"{index}.wav"), "wb") as clip:
            clip.setnchannels(1)
            clip.setsampwidth(2)
            clip.setframerate(_LJ_SAMPLE_RATE)
            clip.writeframes(np.zeros(round(seconds * _LJ_SAMPLE_RATE), np.int16).tobytes())
        text = "a" * round(seconds * _LJ_CHARACTERS_PER_SECOND)
        # tacotron2 reads these paths from its own folder.
        lines.append(f"../../data/.data/{folder.name}/{index}.wav|{text}\n")
    for split in ("train", "val"):
        (folder / f"filelists/ljs_audio_text_{split}_filelist.txt").write_text("".join(lines))


def _save_json(path: Path, content: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
