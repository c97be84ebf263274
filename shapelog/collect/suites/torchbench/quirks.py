"""Everything that is particular to one torchbench model, in one row for each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import Any

from shapelog.collect.suites.torchbench import datasets, detectors, diffusion, inputs, patches
from shapelog.collect.suites.torchbench.context import Context


@dataclass(frozen=True)
class File:
    """A file or folder that torchbench's installer would download, and how to stand in for it."""

    path: str  # under `torchbenchmark/`; `{model}` is the model's name
    make: Callable[[Path, int], None]  # from the path and the batch size
    caveats: tuple[str, ...] = ("data",)


def _nothing(*_: Any) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Quirks:
    """What one torchbench model needs beyond the usual stand-ins."""

    files: tuple[File, ...] = ()
    batch_size: int = 16  # to make the files for, if none is asked
    before_import: Callable[[Context], None] = _nothing
    before_build: Callable[[ModuleType, Context], None] = _nothing  # given the model's module
    after_build: Callable[[Any, Context], None] = _nothing  # given its `Model`
    to_cast: Callable[[Any], Any] = lambda model: model  # what goes into a lower precision
    # For each mode in which a cast cannot work, why. That leaves autocast.
    bf16_obstacles: dict[str, str] = field(default_factory=dict)
    is_warm: bool = False  # spares a long loop its warm-up, if that would change no call

    def generate_missing(self, context: Context) -> None:
        for file in self.files:
            path = context.package / file.path.format(model=context.request.model)
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                file.make(path, context.request.batch_size or self.batch_size)
                context.caveats.update(file.caveats)


def _data(name: str, make: Callable[[Path, int], None]) -> File:
    return File(f"data/.data/{name}", make)


def _data_set(name: str, make: Callable[[Path, int], None]) -> File:
    return File(f"data/.data/{name}", make, ("data", "sizes"))


_COCO = _data_set("coco2017-minimal", datasets.coco)
_OMNIGLOT = File("models/maml_omniglot/batch.pt", inputs.omniglot_tasks)
_DETECTRON2_WEIGHTS = File(
    "models/{model}/.data/{model}.pkl", inputs.empty_detectron2_checkpoint, ("weights",)
)
_NO_BF16_NMS = dict.fromkeys(("train", "eval"), "torchvision's NMS has no bf16 kernel")
_SAM_FILES = (
    _data("sam_inputs/truck.jpg", inputs.truck_photo),
    File("models/{model}/.data/sam_vit_h_4b8939.pth", inputs.empty_checkpoint, ("weights",)),
)

# By name or glob. The first row that matches is the model's.
QUIRKS = {
    "Background_Matting": Quirks(
        files=(_data("Background_Matting_inputs", inputs.matting_frames),), batch_size=4
    ),
    "detectron2_fcos_r_50_fpn": Quirks(  # torchbench has no checkpoint for it
        files=(_COCO,),
        before_import=detectors.import_detectron2,
        after_build=detectors.fill_heads,
        bf16_obstacles=_NO_BF16_NMS,
    ),
    "detectron2_*": Quirks(
        files=(_COCO, _DETECTRON2_WEIGHTS),
        before_import=detectors.import_detectron2,
        after_build=detectors.fill_heads_if_untrained,
        bf16_obstacles=_NO_BF16_NMS,
    ),
    "drq": Quirks(files=(File("models/drq/obs.pkl", inputs.observation),)),
    "functorch_maml_omniglot": Quirks(files=(_OMNIGLOT,)),
    "hf_clip": Quirks(before_build=patches.stand_in_for_clip_processor),
    "hf_T5_generate": Quirks(is_warm=True),
    "maml_omniglot": Quirks(files=(_OMNIGLOT,)),
    "opacus_cifar10": Quirks(before_build=patches.use_old_backward_hooks),
    "pytorch_CycleGAN_and_pix2pix": Quirks(
        files=(_data("pytorch_CycleGAN_and_pix2pix_inputs", inputs.unpaired_images),)
    ),
    "pytorch_stargan": Quirks(files=(_data("pytorch_stargan_inputs", inputs.faces),)),
    "sam": Quirks(files=_SAM_FILES),
    "sam_fast": Quirks(files=_SAM_FILES),
    "simple_gpt": Quirks(before_build=patches.become_one_dtensor_rank),
    "simple_gpt_tp_manual": Quirks(before_build=patches.become_one_rank),
    "speech_transformer": Quirks(
        files=(_data_set("speech_transformer_inputs", datasets.aishell),),
        after_build=patches.end_search_with_the_transcript,
    ),
    "stable_diffusion_text_encoder": Quirks(
        before_build=diffusion.stand_in_for_pipeline,
        to_cast=diffusion.pipeline_networks,
        is_warm=True,
    ),
    "stable_diffusion_unet": Quirks(
        before_build=diffusion.stand_in_for_pipeline,
        to_cast=diffusion.pipeline_networks,
        is_warm=True,
    ),
    "Super_SloMo": Quirks(
        files=(_data("Super_SloMo_inputs", inputs.slow_motion_clips),), batch_size=8
    ),
    "tacotron2": Quirks(
        files=(_data_set("tacotron2-minimal", datasets.lj_speech),),
        batch_size=128,
        before_import=patches.stand_in_for_librosa,
    ),
    "timm_efficientdet": Quirks(
        files=(_COCO,),
        batch_size=100,  # all that torchbench has
        before_build=patches.adapt_effdet,
        bf16_obstacles={"eval": "it hands its results to NumPy, which has no bf16"},
    ),
    "torch_multimodal_clip": Quirks(
        files=(File("models/{model}/.data/pizza.jpg", inputs.photo),),
        before_build=patches.stand_in_for_clip_tokenizer,
    ),
    "vision_maskrcnn": Quirks(
        files=(_COCO,),
        batch_size=1,  # it decodes every image and mask, and uses the first
        after_build=detectors.fill_heads_if_untrained,
        bf16_obstacles=_NO_BF16_NMS,
    ),
    "yolov3": Quirks(files=(_data("coco128", inputs.labelled_squares),)),
}


def quirks_of(model: str) -> Quirks:
    for pattern, quirks in QUIRKS.items():
        if fnmatchcase(model, pattern):
            return quirks
    return Quirks()
