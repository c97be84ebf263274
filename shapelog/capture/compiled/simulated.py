"""Inductor on the simulator. It writes its kernels, builds none, and chooses by estimates."""

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from unittest import mock

import numpy as np
from torch import Tensor

from shapelog._torch import inductor
from shapelog._util.importing import after_import
from shapelog.capture.compiled.watch import COMPILER
from shapelog.capture.simulator import host_code, runtime
from shapelog.capture.triton_launches.driver import driver_for
from shapelog.core.cards import Card
from shapelog.core.caveats import Caveat
from shapelog.core.signature import short_dtype

_VECTOR_BYTES = 16
_WORTH_PADDING = 1.1  # as much faster as Inductor asks that it be


@contextlib.contextmanager
def simulated_compiler(
    simulator: AbstractContextManager, caveat: Callable[[str], None]
) -> Iterator[None]:
    card = runtime.loaded_card
    note_choice = functools.partial(caveat, Caveat.TUNING)

    def should_pad(*operands: Tensor | bool) -> bool:
        note_choice()
        return card is not None and _is_faster_padded(card, *operands)  # type: ignore[arg-type]

    with COMPILER.watching(), contextlib.ExitStack() as stack:
        # A real run must not find these choices in Inductor's caches.
        caches = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        stack.enter_context(mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=caches))
        COMPILER.hooks.without_a_gpu(lambda: simulator, should_pad, note_choice)
        if card is not None:
            COMPILER.while_compiling.append(host_code.hollow)
            stack.callback(COMPILER.while_compiling.remove, host_code.hollow)
            use_driver = lambda _: stack.enter_context(driver_for(card))  # noqa: E731
            stack.enter_context(after_import("triton.runtime.driver", use_driver))
        yield


def _is_faster_padded(
    card: Card, left: Tensor, right: Tensor, copies_left: bool, copies_right: bool
) -> bool:
    from shapelog.costmodel import gemm  # pyarrow takes a while to import
    from shapelog.costmodel.constants import constants_for

    ((*outer, m, k), left_strides), ((*_, n), right_strides) = map(inductor.hints, (left, right))
    batch, size = math.prod(outer), left.itemsize
    rows = max(left_strides[-2:]), max(right_strides[-2:]), n
    widest_load = math.gcd(*(row * size for row in rows), _VECTOR_BYTES)
    dtype = short_dtype(str(left.dtype))
    moved = batch * (m * k + k * n + m * n) * size
    halvings = np.array([math.log2(_VECTOR_BYTES / widest_load) * (size <= 2), 0])
    both = (np.full(2, value) for value in (batch, m, n, k, dtype, moved))
    work = gemm.Work(*both, halvings, np.full(2, dtype == "f32"))  # type: ignore[call-arg]
    plain_us, padded_us = gemm.time_us(work, card, constants_for(card))
    odd_m, odd_k, odd_n = (length * size % _VECTOR_BYTES > 0 for length in (m, k, n))
    copied = m * k * (copies_left and (odd_m or odd_k)) + k * n * (
        copies_right and (odd_k or odd_n)
    )
    copying_us = 2e6 * batch * copied * size / card.bytes_per_second
    return bool(plain_us > _WORTH_PADDING * (padded_us + copying_us))
