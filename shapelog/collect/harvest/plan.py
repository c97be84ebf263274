"""From a harvest's flags to its list of jobs."""

import itertools
from collections.abc import Sequence
from typing import Any

from shapelog._util.errors import ShapeLogError, unknown
from shapelog._util.globs import split_list
from shapelog.collect.job import DTYPES, Job
from shapelog.collect.suites import MODES, Request, Suite, choose_models
from shapelog.collect.suites.llm.configs import DENOISERS
from shapelog.query.matching import parse_sizes

_TEXT_MODELS = "--suite llm, hf: models and the text models of --suite builtin"


def plan_jobs(
    suite: Suite,
    models: str,
    modes: str | None,
    dtype: str,
    batch_sizes: str | None = None,
    seq_lens: str | None = None,
    tp_sizes: str | None = None,
    **settings: bool,
) -> list[Job]:
    """A job for every combination. `settings` are further fields of each `Request`."""
    if dtype not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)
    asked_modes = None if modes is None else _modes(modes)
    batches = _sizes("batch_size", batch_sizes)
    lengths, ranks = _sizes("seq_len", seq_lens), _sizes("tp", tp_sizes)
    chosen = choose_models(suite, models)
    others = [model for source, model in chosen if not source.takes_seq_len(model)]
    if seq_lens and len(others) == len(chosen):
        raise ShapeLogError(f"--seq-len applies only to {_TEXT_MODELS}")
    if others and (tp_sizes or dtype == "fp8"):
        flag = "--tp" if tp_sizes else "--dtype fp8"
        raise ShapeLogError(f"{flag} applies only to {_TEXT_MODELS}; leave out {others[0]}")
    jobs = []
    for source, model in chosen:
        own_modes = asked_modes or _default_modes(suite, source, model)
        own_lengths = [None] if model in others else lengths
        for mode, batch, length, tp in itertools.product(own_modes, batches, own_lengths, ranks):
            sizes: dict[str, Any] = {"batch_size": batch, "seq_len": length, "tp": tp}
            request = Request(model=model, mode=mode, dtype=dtype, **sizes, **settings)
            jobs.append(Job(source, request, dtype))
    return jobs


def _modes(text: str) -> list[str]:
    modes = list(dict.fromkeys(split_list(text) or [text]))
    for mode in modes:
        if mode not in MODES:
            raise unknown("mode", mode, MODES)
    return modes


def _default_modes(asked: Suite, source: Suite, model: str) -> list[str]:
    if "llm" in (asked.name, source.name) and model not in DENOISERS:
        return ["train", "prefill", "decode"]
    return ["train", "eval"]


def _sizes(name: str, text: str | None) -> Sequence[int | None]:
    return [None] if text is None else parse_sizes(name, text)
