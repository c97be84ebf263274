"""Preparing the server that a harvest's workers are forked from."""

import contextlib
import importlib

from shapelog.capture.simulator import runtime
from shapelog.core.cards import Card

# Any optimizer imports the first, and the simulator's meta kernels the others.
_TORCH_LATE_IMPORTS = ("torch._dynamo", "torch._subclasses.fake_tensor", "unittest.mock")


def set_up(card: Card | None, gpus: int, libraries: list[str]) -> None:
    if card is not None:
        runtime.load(card, gpus)
        from shapelog._torch.internals import allow_cuda_after_forks

        allow_cuda_after_forks()  # importing torchao, as transformers may, starts CUDA
    importlib.import_module("shapelog.collect.harvest.attempt")
    for library in (*_TORCH_LATE_IMPORTS, *libraries) if libraries else ():
        with contextlib.suppress(Exception):  # the run that needs it will say what is wrong
            importlib.import_module(library)
