"""The commands that make logs: models, harvest, status and record."""

import dataclasses
import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shapelog._util.errors import ShapeLogError
from shapelog._util.globs import split_list
from shapelog.cli import options
from shapelog.cli.output import emit, note, print_json, with_progress
from shapelog.core.cards import CARDS
from shapelog.store.places import LOCAL

if TYPE_CHECKING:
    from shapelog.store.status import RunStatus

_SIMULATED = ", ".join(f"sim:{card}" for card in CARDS)
Device = Annotated[
    str,
    Option(
        metavar="D", help=f"Run on auto, cuda, cpu, sim, {_SIMULATED}, sim:CARD.toml or sim:cpu."
    ),
]
OpFilter = Annotated[str | None, Option("--ops", metavar="OPS", help="Keep only these ops.")]
Regions = Annotated[
    str | None,
    Option(metavar="CLASS,...", help="Also log each call of these modules' classes as a region."),
]
Values = Annotated[
    bool, Option(help="Keep summaries of the values in integer tensors and attention masks.")
]
Force = Annotated[bool, Option("--force", help="Let a simulated run replace a real one.")]
AllowWrites = Annotated[
    bool,
    Option("--allow-writes", help="Let simulated code write its made-up numbers to your files."),
]
AllowNetwork = Annotated[
    bool,
    Option("--allow-network", help="Let simulated code send its made-up numbers to servers."),
]


class StepEnd(enum.StrEnum):
    """What ends a script's step when it returns."""

    optimizer = "optimizer"
    forward = "forward"


def models(
    suite: options.SuiteName = "auto",
    torchbench: options.Checkout = None,
    everything: Annotated[
        bool, Option("--all", help="List canary and extended models too.")
    ] = False,
    json: options.Json = False,
) -> None:
    """List the models that can be harvested."""
    from shapelog._util.text import table
    from shapelog.collect.suites import find_suite

    source = find_suite(suite, torchbench)
    names = source.models() + (source.other_models() if everything else [])
    if json:
        print_json({"model": name, "suite": source.name} for name in names)
    else:
        emit(table(["model", "suite"], [[name, source.name] for name in names]))
        note("timm:NAME, torchvision:NAME and hf:HUB_ID_OR_FOLDER work too")


def harvest(
    models: Annotated[
        str | None,
        Option(
            metavar="NAMES",
            help="Run these models: all, names, globs, timm:NAME or hf:ID. Only --suite llm has a "
            "default, which is all.",
        ),
    ] = None,
    suite: options.SuiteName = "auto",
    torchbench: options.Checkout = None,
    detectron2: Annotated[
        Path | None,
        Option(metavar="DIR", help="Use this checkout of detectron2 in place of $DETECTRON2_DIR."),
    ] = None,
    mode: Annotated[
        str | None,
        Option(
            metavar="MODES",
            help="Run each model in these modes: train, eval, prefill or decode. The default is "
            "train,eval, or train,prefill,decode for the llm suite.",
        ),
    ] = None,
    device: Device = "auto",
    dtype: Annotated[
        str,
        Option(metavar="T", help="Run in bf16, fp16, fp32, fp8 or amp, which is bf16 autocast."),
    ] = "bf16",
    batch_size: Annotated[
        str | None, Option(metavar="N,...", help="Run at each of these batch sizes.")
    ] = None,
    seq_len: Annotated[
        str | None, Option(metavar="N,...", help="Run text models at each of these lengths.")
    ] = None,
    tp: Annotated[
        str | None,
        Option(metavar="N,...", help="Run language models as one of N tensor-parallel ranks."),
    ] = None,
    compile: Annotated[bool, Option("--compile", help="Run under torch.compile.")] = False,
    unquantized: Annotated[
        bool, Option("--unquantized", help="Leave a config's quantization_config aside.")
    ] = False,
    ops: OpFilter = None,
    regions: Regions = None,
    values: Values = True,
    jobs: Annotated[
        int | None,
        Option(min=1, help="Run this many workers at once. The default is one per core or GPU."),
    ] = None,
    timeout: Annotated[
        float, Option(min=0.001, metavar="SECONDS", help="Give up on a model after this long.")
    ] = 900,
    resume: Annotated[
        bool, Option("--resume", help="Skip the runs that the folder already holds.")
    ] = False,
    force: Force = False,
    shard: options.Shard = None,
    download: Annotated[
        bool, Option("--download", help="Let torchbench's models download weights and data.")
    ] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let an hf: model run its repository's code.")
    ] = False,
    allow_writes: AllowWrites = False,
    allow_network: AllowNetwork = False,
    logs: options.WriteLogs = LOCAL,
    json: options.Json = False,
) -> int:
    """Run models and log every operator call of one step."""
    from shapelog._util.shards import take_shard
    from shapelog.collect.harvest.models import harvest
    from shapelog.collect.harvest.plan import plan_jobs
    from shapelog.collect.job import CollectSettings
    from shapelog.collect.suites import find_suite
    from shapelog.collect.target import resolve_target

    if models is None:
        if suite != "llm":
            raise ShapeLogError("no --models given; use --models all, or see `shapelog models`")
        models = "all"
    wishes = {"download": download, "trust_remote_code": trust_remote_code, "compile": compile}
    wishes["unquantized"] = unquantized
    source = find_suite(suite, torchbench, detectron2)
    if "all" in split_list(models) and source.name == "builtin" and suite == "auto":
        note(
            f"`all` means the {len(source.models())} built-in models here; for all of "
            "torchbench's, name a checkout of github.com/pytorch/benchmark with --torchbench"
        )
    planned = plan_jobs(source, models, mode, dtype, batch_size, seq_len, tp, **wishes)
    planned = take_shard(planned, shard)
    settings = CollectSettings(
        folder=logs,
        ops=ops,
        regions=tuple(split_list(regions or "")),
        values=values,
        eager=not compile,
        jobs=jobs,
        timeout=timeout,
        resume=resume,
        force=force,
        allow_writes=allow_writes,
        allow_network=allow_network,
    )
    runs = harvest(planned, resolve_target(device), settings)
    statuses = []
    try:
        for status in with_progress(runs, len(planned), "run"):
            statuses.append(status)
    except KeyboardInterrupt:
        note(f"stopped with {len(statuses)} of {len(planned)} runs kept; --resume does the rest")
        return 130
    return _report(statuses, logs, json)


def _report(statuses: list["RunStatus"], logs: Path, json: bool) -> int:
    from shapelog.report.runs import status_summary, status_table

    statuses.sort(key=lambda status: (status.model.lower(), status.run))
    notable = [status for status in statuses if status.status != "ok" or status.notes]
    if json:
        print_json(map(dataclasses.asdict, statuses))
    else:
        emit([*(status_table(notable) if notable else []), *status_summary(statuses)])
        note(f"the logs are in {logs}; `shapelog status` lists each run")
    return int(any(status.status == "failed" for status in statuses))


def status(
    logs: options.ReadLogs = None,
    models: Annotated[
        str, Option(metavar="NAMES", help="Show only these models, by name, short name or glob.")
    ] = "all",
    suite: Annotated[
        str | None, Option(metavar="NAME", help="Show only the runs of this suite.")
    ] = None,
    batch_size: Annotated[
        str | None, Option(metavar="N,...", help="Show only the runs at these batch sizes.")
    ] = None,
    seq_len: Annotated[
        str | None, Option(metavar="N,...", help="Show only the runs at these sequence lengths.")
    ] = None,
    tp: Annotated[
        str | None, Option(metavar="N,...", help="Show only these tensor-parallel sizes.")
    ] = None,
    gpu: Annotated[
        str | None,
        Option(metavar="GLOB", help="Show only runs on this GPU, such as '*H100*' or `none`."),
    ] = None,
    output: Annotated[bool, Option("--output", help="Print what the failed runs printed.")] = False,
    json: options.Json = False,
) -> None:
    """Show how each run of a harvest went."""
    from shapelog._util.text import printable
    from shapelog.query.select import Selection
    from shapelog.query.statuses import filter_statuses
    from shapelog.report.runs import status_summary, status_table
    from shapelog.store.status import read_statuses

    # A harvest in which every run failed has statuses to show, though it has no logs.
    failed_only = logs is None and read_statuses(LOCAL)
    folder = options.locate_logs(str(LOCAL) if failed_only else logs)
    statuses = read_statuses(folder)
    if not statuses:
        raise ShapeLogError(f"{folder} holds no run statuses; name a harvest's folder with --logs")
    sizes: dict[str, Any] = {"batch_size": batch_size, "seq_len": seq_len, "tp": tp}
    statuses = filter_statuses(statuses, Selection(models=models, gpu=gpu, suite=suite, **sizes))
    if not statuses:
        note("no run matches these filters; `shapelog status` without them lists every run")
    if json:
        print_json(map(dataclasses.asdict, statuses))
        return
    if statuses:
        emit([*status_table(statuses), *status_summary(statuses)])
    failures = [run for run in statuses if run.output]
    for run in failures if output else ():
        emit(["", f"--- {printable(run.run)}", *map(printable, run.output.splitlines())])
    if failures and not output:
        note("--output prints what the failed runs printed")


def record(
    command: Annotated[
        list[str], Argument(metavar="-- (SCRIPT.py | -m MODULE) [ARGS]...", show_default=False)
    ],
    name: Annotated[
        str | None,
        Option(metavar="NAME", help="Give the model this name instead of the script's stem."),
    ] = None,
    skip: Annotated[
        int, Option(min=0, metavar="N", help="Leave out the set-up and the first N steps.")
    ] = 0,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Record N steps, and then stop the script.")
    ] = None,
    step: Annotated[
        StepEnd,
        Option(help="End a step when an optimizer's step, or the outermost module, returns."),
    ] = StepEnd.optimizer,
    world_size: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Run as one rank of a simulated group of N processes."),
    ] = None,
    rank: Annotated[
        int | None, Option(min=0, metavar="R", help="Be this rank of the group. The default is 0.")
    ] = None,
    eager: Annotated[bool, Option("--eager", help="Run compiled code without Inductor.")] = False,
    device: Device = "auto",
    ops: OpFilter = None,
    regions: Regions = None,
    values: Values = True,
    timeout: Annotated[
        float | None,
        Option(min=0.001, metavar="SECONDS", help="Stop the script after this long."),
    ] = None,
    allow_writes: AllowWrites = False,
    allow_network: AllowNetwork = False,
    force: Force = False,
    logs: options.WriteLogs = LOCAL,
    module: Annotated[bool, Option("-m", hidden=True)] = False,  # for a line without the `--`
) -> int:
    """Log every operator call of your own script, unchanged."""
    from shapelog.collect.job import CollectSettings
    from shapelog.collect.record.command import Window, parse_script
    from shapelog.collect.record.launch import record_script
    from shapelog.collect.target import resolve_target
    from shapelog.report.runs import script_notes

    if name is not None and not (name.strip() and name.isprintable()):
        raise ShapeLogError(f"--name {name!r} is not a name; give printable text")
    window = Window(skip=skip, steps=steps, step=step.value)
    script = parse_script(["-m", *command] if module else command, window, world_size)
    script = dataclasses.replace(script, rank=rank)
    settings = CollectSettings(
        folder=logs,
        ops=ops,
        regions=tuple(split_list(regions or "")),
        values=values,
        eager=eager,
        timeout=timeout,
        force=force,
        allow_writes=allow_writes,
        allow_network=allow_network,
    )
    result = record_script(script, name, resolve_target(device), settings)
    for text in script_notes(result.status, result.failed_call, logs):
        note(text)
    if result.stopped_by is not None:
        return 128 + result.stopped_by
    if result.status.fail_type == "KeyboardInterrupt":
        return 130
    return int(result.status.status == "failed")
