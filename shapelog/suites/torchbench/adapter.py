"""Building and stepping a torchbench model, inside a worker."""

import functools
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from shapelog.errors import first_line
from shapelog.suites.protocol import Request, Skip, Workload
from shapelog.suites.torchbench.inputs import (
    generate_missing,
    missing_data,
    stand_in_for_clip_inputs,
)
from shapelog.suites.torchbench.mirror import enter_mirror
from shapelog.suites.torchbench.offline import NoDownload, go_offline

# Where a module's name is not what to give pip.
_PACKAGES = {
    "cv2": "opencv-python",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "yaml": "pyyaml",
    "PIL": "pillow",
    "doctr": "python-doctr",
    "torchmultimodal": "torchmultimodal-nightly",
    "pkg_resources": "'setuptools<81'",
    "detectron2": "git+https://github.com/facebookresearch/detectron2",
    "segment_anything_fast": "git+https://github.com/meta-pytorch/segment-anything-fast",
}


def build(checkout: Path, package: str | None, request: Request, device: str) -> Workload:
    if request.mode == "decode":
        raise Skip("torchbench has no decode mode; use --suite builtin, or an hf: model")
    mirror = enter_mirror(checkout, package)
    if data := missing_data(mirror, request.model):
        also = " and detectron2" if request.model.startswith("detectron2") else ""
        raise Skip(f"needs {data}{also}: run torchbench's `install.py {request.model}`")
    sys.argv[1:] = []  # some models parse it
    caveats: set[str] = set()
    with _explained(request):
        caveats |= generate_missing(mirror, request.model, request.batch_size)
        if not request.download:
            go_offline(caveats)
        model_class = _model_class(package, request.model)
        if request.model == "hf_clip" and not request.download:
            stand_in_for_clip_inputs(sys.modules[model_class.__module__])
            caveats.add("data")
        # Its own bf16 reaches only some modules and inputs, so we start from fp32 and cast.
        model = model_class(
            test=request.mode,
            device=device,
            batch_size=request.batch_size,
            extra_args=["--precision", "fp32"],
        )
    if request.mode == "train" and getattr(model, "TORCHVISION_MODEL", False):
        caveats.add("extra-forward")
    inputs = getattr(model, "example_inputs", None)
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
    return Workload(
        step=_Stepper(model, request),
        roots=model,
        batch_size=getattr(model, "batch_size", None),
        seq_len=tokens.size(1) if tokens is not None and tokens.dim() == 2 else None,
        caveats=caveats,
    )


def _model_class(package: str | None, name: str) -> Any:
    if package is None:
        return importlib.import_module("torchbenchmark").load_model_by_name(name)
    model_class = importlib.import_module(f"torchbenchmark.{package.replace('/', '.')}").Model
    if not hasattr(model_class, "name"):
        model_class.name = name
    return model_class


def adjustable_batch_size(package: str | None, request: Request) -> int | None:
    model_class = _model_class(package, request.model)
    if not getattr(model_class, "ALLOW_CUSTOMIZE_BSIZE", True):
        return None
    return getattr(model_class, f"DEFAULT_{request.mode.upper()}_BSIZE", None)


class _Stepper:
    def __init__(self, model: Any, request: Request) -> None:
        self.model, self.request = model, request
        if inspect.ismethod(method := getattr(model, request.mode, None)):
            setattr(model, request.mode, _raising_returned_errors(method))

    def __call__(self) -> None:
        with _explained(self.request):
            try:
                self.model.invoke()
            except NotImplementedError as error:
                if not (_is_refusal(error) and self._offers_only_its_module()):
                    raise
                module, inputs = self.model.get_module()
                with torch.no_grad():
                    module(**inputs) if isinstance(inputs, Mapping) else module(*inputs)

    def _offers_only_its_module(self) -> bool:
        """A model that trains but refuses eval is train-only; one that refuses both is not."""
        if self.request.mode != "eval":
            return False
        train = getattr(type(self.model), "train", None)
        return train is None or "NotImplementedError" in train.__code__.co_names


def _raising_returned_errors(method: Any) -> Any:
    @functools.wraps(method)
    def run() -> Any:
        result = method()
        if isinstance(result, Exception):  # some models return the error that they mean to raise
            raise result
        return result

    return run


def _is_refusal(error: BaseException) -> bool:
    """Whether the model declined, as opposed to torch lacking a kernel."""
    from_torch = any(words in str(error) for words in ("not implemented for '", "Could not run '"))
    return isinstance(error, NotImplementedError) and not from_torch


@contextmanager
def _explained(request: Request) -> Iterator[None]:
    """Turn what the user can put right, and what the model declines, into a skip."""
    try:
        yield
    except Exception as error:
        if _is_refusal(error):
            reason = "" if "_BSIZE is not implemented" in str(error) else first_line(error)
            raise Skip(f"has no {request.mode} mode{reason and ' here: '}{reason}") from error
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, NoDownload):
                raise Skip(str(cause)) from error
            if type(cause).__name__ == "LocalEntryNotFoundError" and not request.download:
                raise Skip(
                    "needs files from the Hugging Face hub; --download fetches them"
                ) from error
            if isinstance(cause, ModuleNotFoundError) and cause.name:
                raise Skip(_missing_module(cause.name, request.model)) from error
            cause = cause.__cause__ or cause.__context__
        if isinstance(error, FileNotFoundError) and error.filename:
            raise Skip(_missing_files(Path(error.filename).name, request.model)) from error
        raise


def _missing_module(module: str, model: str) -> str:
    top = module.partition(".")[0]
    if top == "torchbenchmark":  # it falls back on a private installer when its data is absent
        return _missing_files("its data", model)
    return f"needs {module}: pip install {_PACKAGES.get(top, top)}"


def _missing_files(what: str, model: str) -> str:
    return f"needs {what}: run torchbench's `install.py {model}`"
