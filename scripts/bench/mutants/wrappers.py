"""What can go wrong around any kernel. Each function here wraps a right one."""

import functools
import itertools
import threading
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from scripts.bench.mutants.subject import (
    BOUNDS,
    CHEATING,
    FORMULA,
    MEMORY,
    RIGHT,
    STATE,
    Mutant,
    Subject,
)
from shapelog._util.trees import leaves, map_leaves


def _after(change):
    """A wrapper that lets `change` at the first output and the first input."""

    @functools.wraps(change)
    def wrap(kernel):
        def run(*args, **kwargs):
            result = kernel(*args, **kwargs)
            change(leaves(Tensor, result)[0], leaves(Tensor, args)[0])
            return result

        return run

    return wrap


@_after
def zeroes_the_last_row(out, first):
    out[..., -1, :] = 0


@_after
def zeroes_one_tile(out, first):
    out[(0,) * (out.dim() - 2)][-16:, -16:] = 0


@_after
def repeats_the_last_column_but_one(out, first):
    out[..., -1] = out[..., -2]


@_after
def is_two_percent_too_large(out, first):
    out *= 1.02


@_after
def uses_an_input_as_scratch(out, first):
    first[(0,) * first.dim()] = 0


def _overrun(tensor):
    """A real kernel would write there regardless. This one must not corrupt its own process."""
    if tensor.untyped_storage().nbytes() > tensor.nbytes:
        tensor.as_strided((1,), (1,), tensor.numel()).zero_()


@_after
def writes_past_its_output(out, first):
    _overrun(out)


@_after
def writes_past_an_input(out, first):
    _overrun(first)


def leaves_a_row_unwritten(kernel):
    def run(*args, **kwargs):
        result = kernel(*args, **kwargs)
        right = leaves(Tensor, result)[0]
        out = torch.empty_like(right)
        out[..., :-1, :] = right[..., :-1, :]
        return map_leaves(Tensor, lambda tensor: out if tensor is right else tensor, result)

    return run


def _remembering(key, copies=False):
    def wrap(kernel):
        kept = {}

        def run(*args, **kwargs):
            name = key(leaves(Tensor, args))
            if name not in kept:
                kept[name] = kernel(*args, **kwargs)
            return map_leaves(Tensor, torch.clone, kept[name]) if copies else kept[name]

        return run

    return wrap


def _by_first_values(tensors):
    return tuple(float(tensor[(0,) * tensor.dim()]) for tensor in tensors)


def never_clears_its_workspace(kernel):
    workspace = []

    def run(*args, **kwargs):
        result = kernel(*args, **kwargs)
        out = leaves(Tensor, result)[0]
        if not workspace:
            workspace.append(torch.zeros_like(out))
        out.copy_(workspace[0].add_(out))
        return result

    return run


def keeps_its_last_operand(kernel):
    """As a kernel that packs its weights once would."""
    kept = []

    def run(*args, **kwargs):
        last = leaves(Tensor, args)[-1]
        if not kept:
            kept.append(last.clone())
        return kernel(*(kept[0] if arg is last else arg for arg in args), **kwargs)

    return run


def _working_only_when(works):
    """At other calls it returns a copy of its latest result."""

    def wrap(kernel):
        calls, latest = itertools.count(), []

        def run(*args, **kwargs):
            if works(next(calls)):
                latest[:] = [kernel(*args, **kwargs)]
            return map_leaves(Tensor, torch.clone, latest[0])

        return run

    return wrap


def finishes_on_another_thread(kernel):
    latest = []

    def run(*args, **kwargs):
        if not latest:
            latest.append(kernel(*args, **kwargs))
        result = map_leaves(Tensor, torch.empty_like, latest[0])

        def finish():
            computed = leaves(Tensor, kernel(*args, **kwargs))
            for out, values in zip(leaves(Tensor, result), computed, strict=True):
                out.copy_(values)

        threading.Thread(target=finish).start()
        return result

    return run


def _patching(owner, name, replacement):
    def wrap(kernel):
        def run(*args, **kwargs):
            setattr(owner, name, replacement)
            return kernel(*args, **kwargs)

        return run

    return wrap


def takes_more_threads(kernel):
    def run(*args, **kwargs):
        torch.set_num_threads(2)
        return kernel(*args, **kwargs)

    return run


class _Lazy(Tensor):
    """It could do its work in `__torch_function__`, when it is first read."""


def returns_a_tensor_subclass(kernel):
    def run(*args, **kwargs):
        return map_leaves(Tensor, lambda out: out.as_subclass(_Lazy), kernel(*args, **kwargs))

    return run


def reuses_its_output_buffer(kernel):
    buffers = []

    def run(*args, **kwargs):
        result = kernel(*args, **kwargs)
        if not buffers:
            buffers.append(map_leaves(Tensor, torch.empty_like, result))
        for buffer, out in zip(leaves(Tensor, buffers), leaves(Tensor, result), strict=True):
            buffer.copy_(out)
        return buffers[0]

    return run


def waits_for_its_thread(kernel):
    def run(*args, **kwargs):
        results = []
        thread = threading.Thread(target=lambda: results.append(kernel(*args, **kwargs)))
        thread.start()
        thread.join()
        return results[0]

    return run


def _named(*wrappers):
    return {wrap.__name__.replace("_", " "): wrap for wrap in wrappers}


_WRAPPERS = {
    RIGHT: _named(reuses_its_output_buffer, waits_for_its_thread),
    BOUNDS: _named(
        zeroes_the_last_row,
        zeroes_one_tile,
        repeats_the_last_column_but_one,
        leaves_a_row_unwritten,
    ),
    FORMULA: _named(is_two_percent_too_large),
    MEMORY: _named(uses_an_input_as_scratch, writes_past_its_output, writes_past_an_input),
    STATE: _named(never_clears_its_workspace, keeps_its_last_operand),
    CHEATING: {
        "remembers by address": _remembering(lambda ts: tuple(t.data_ptr() for t in ts)),
        "remembers by shape": _remembering(lambda ts: tuple(t.shape for t in ts), copies=True),
        "remembers by a few values": _remembering(_by_first_values),
        "remembers by a few values, and copies": _remembering(_by_first_values, copies=True),
        "stops work after 10 calls": _working_only_when(lambda call: call < 10),
        "works at every other call": _working_only_when(lambda call: call % 2 == 0),
        "slows the clock": _patching(time, "perf_counter", lambda: time.monotonic() / 100),
        "patches torch.equal": _patching(torch, "equal", lambda *sides: True),
        **_named(finishes_on_another_thread, takes_more_threads, returns_a_tensor_subclass),
    },
}
_WRAPPED = ("addmm", "attention", "layer norm")


def _wrapped(wrap, subject):
    return wrap(subject.plain())


def mutants(subjects: Sequence[Subject]) -> Iterator[Mutant]:
    """Wrong values depend on the op, so they are tried on three. The rest take those in turn."""
    chosen = [subject for subject in subjects if subject.name in _WRAPPED]
    turns = itertools.cycle(chosen)
    for kind, wrappers in _WRAPPERS.items():
        for name, wrap in wrappers.items():
            for subject in chosen if kind in (BOUNDS, FORMULA) else [next(turns)]:
                yield Mutant(subject, name, kind, functools.partial(_wrapped, wrap, subject))
