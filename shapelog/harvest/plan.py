"""From a harvest's flags to its list of jobs."""

import itertools

from shapelog.errors import ShapeLogError, unknown
from shapelog.harvest.job import DTYPES, Job
from shapelog.names import split_list
from shapelog.suites import MODES, Request, Suite, choose_models


def plan_jobs(
    suite: Suite,
    models: str,
    modes: str,
    dtype: str,
    batch_sizes: str | None = None,
    seq_lens: str | None = None,
    **permissions: bool,
) -> list[Job]:
    if dtype not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)
    for mode in split_list(modes) or [modes]:
        if mode not in MODES:
            raise unknown("mode", mode, MODES)
    batches, lengths = _sizes("--batch-size", batch_sizes), _sizes("--seq-len", seq_lens)
    chosen = choose_models(suite, models)
    if seq_lens and not any(source.takes_seq_len(model) for source, model in chosen):
        raise ShapeLogError(
            "--seq-len applies only to text models of --suite builtin, and hf: ones"
        )
    jobs = []
    for source, model in chosen:
        own_lengths = lengths if source.takes_seq_len(model) else [None]
        for mode, batch, length in itertools.product(
            dict.fromkeys(split_list(modes)), batches, own_lengths
        ):
            request = Request(
                model=model, mode=mode, batch_size=batch, seq_len=length, **permissions
            )
            jobs.append(Job(source, request, dtype))
    return jobs


def _sizes(flag: str, text: str | None) -> list[int | None]:
    if text is None:
        return [None]
    items = split_list(text)
    if not items or not all(item.isdecimal() and int(item) > 0 for item in items):
        raise ShapeLogError(f"cannot read {flag} {text!r}; give positive numbers, such as 1,8,32")
    return list(dict.fromkeys(map(int, items)))
