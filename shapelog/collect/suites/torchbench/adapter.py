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

from shapelog._torch.error_wordings import lacks_kernel
from shapelog._util.errors import first_line
from shapelog.collect.suites.protocol import ModelStep, Request, Skip
from shapelog.collect.suites.torchbench.context import Context
from shapelog.collect.suites.torchbench.mirror import enter_mirror
from shapelog.collect.suites.torchbench.offline import NoDownload, allow_random_weights, go_offline
from shapelog.collect.suites.torchbench.quirks import quirks_of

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
    "hydra": "hydra-core",
    "segment_anything_fast": "git+https://github.com/meta-pytorch/segment-anything-fast",
}


def build(
    checkout: Path, package: str | None, request: Request, device: str, detectron2: Path | None
) -> ModelStep:
    if request.mode not in ("train", "eval"):
        raise Skip(f"torchbench has no {request.mode} mode; use an hf: model")
    mirror = enter_mirror(checkout, package)
    context = Context(request=request, device=device, package=mirror, detectron2=detectron2)
    quirks = quirks_of(request.model)
    sys.argv[1:] = []  # some models parse it
    with _explained(request):
        allow_random_weights(context.caveats)
        if not request.download:
            go_offline(context.caveats)
        quirks.before_import(context)
        quirks.generate_missing(context)
        model_class = _model_class(package, request.model)
        quirks.before_build(sys.modules[model_class.__module__], context)
        # Its own bf16 reaches only some modules and inputs, so we start from fp32 and cast.
        model = model_class(
            test=request.mode,
            device=device,
            batch_size=request.batch_size,
            extra_args=["--precision", "fp32"],
        )
        quirks.after_build(model, context)
    if request.mode == "train" and getattr(model, "TORCHVISION_MODEL", False):
        context.caveats.add("extra-forward")
    return ModelStep(
        step=_Stepper(model, request),
        roots=quirks.to_cast(model),
        is_warm=quirks.is_warm,
        batch_size=getattr(model, "batch_size", None),
        seq_len=_sequence_length(model),
        caveats=context.caveats,
    )


def _sequence_length(model: Any) -> int | None:
    inputs = getattr(model, "example_inputs", None)
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
    return tokens.size(1) if tokens is not None and tokens.dim() == 2 else None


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
                self._run_module()

    @torch.no_grad()
    def _run_module(self) -> None:
        module, inputs = self.model.get_module()
        if isinstance(inputs, Mapping):
            module(**inputs)
        else:
            module(*inputs)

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
    return isinstance(error, NotImplementedError) and not lacks_kernel(error)


@contextmanager
def _explained(request: Request) -> Iterator[None]:
    """Turn what the user can put right, and what the model declines, into a skip."""
    try:
        yield
    except Exception as error:
        if reason := _reason_to_skip(error, request):
            raise Skip(reason) from error
        raise


def _reason_to_skip(error: Exception, request: Request) -> str | None:
    if _is_refusal(error):
        reason = first_line(error)
        if not reason or "_BSIZE is not implemented" in reason:
            return f"has no {request.mode} mode"
        return f"has no {request.mode} mode here: {reason}"
    for cause in _causes(error):
        if isinstance(cause, NoDownload):
            return str(cause)
        if type(cause).__name__ == "LocalEntryNotFoundError" and not request.download:
            return "needs files from the Hugging Face hub; --download fetches them"
        if isinstance(cause, ModuleNotFoundError) and cause.name:
            return _missing_module(cause.name, request.model)
    if isinstance(error, FileNotFoundError) and error.filename:
        return _missing_files(Path(error.filename).name, request.model)
    return None


def _causes(error: BaseException) -> list[BaseException]:
    """The error and those that led to it. `raise ... from` can make the chain a loop."""
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    return causes


def _missing_module(module: str, model: str) -> str:
    top = module.partition(".")[0]
    if top == "torchbenchmark":  # it falls back on a private installer when its data is absent
        return _missing_files("its data", model)
    return f"needs {module}: pip install {_PACKAGES.get(top, top)}"


def _missing_files(what: str, model: str) -> str:
    return f"needs {what}: run torchbench's `install.py {model}`"
