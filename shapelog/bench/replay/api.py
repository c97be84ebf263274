"""`shapelog replay`, from Python."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from shapelog._util.errors import ShapeLogError, first_line
from shapelog._util.globs import split_list
from shapelog.bench.replay.files import ResultsFile, to_table
from shapelog.bench.replay.gates import tripped_gates
from shapelog.bench.replay.impls import Impl, parse_impl
from shapelog.bench.replay.plan import Replay
from shapelog.bench.replay.settings import FLAGS, Settings
from shapelog.core.ops.names import op_text
from shapelog.query.ranking import choose
from shapelog.query.select import select, selection_of
from shapelog.store.places import locate

if TYPE_CHECKING:
    import pandas as pd


def benchmark(
    ops: str,
    *impls: Callable[..., Any] | str,
    baseline: Callable[..., Any] | str = "aten",
    check_against: Callable[..., Any] | str | None = None,
    logs: str | Path | None = None,
    top: int | None = None,
    cover: float | None = None,
    shard: str | None = None,
    out: str | Path | None = None,
    device: str = Settings.device,
    dtype: Any = Settings.dtype,
    check_only: bool = Settings.check_only,
    overwrites: str | Sequence[str] = Settings.overwrites,
    on: str | None = Settings.on,
    in_process: bool = Settings.in_process,
    budget: float | None = Settings.budget,
    timeout: float = Settings.timeout,
    fail_slower: float | None = Settings.fail_slower,
    min_coverage: float | None = Settings.min_coverage,
    min_effect: float = Settings.min_effect,
    timer: str = Settings.timer,
    cold: bool = Settings.cold,
    instructions: bool = Settings.instructions,
    threads: int = Settings.threads,
    seed: int = Settings.seed,
    tf32: bool | None = Settings.tf32,
    reduced_precision: bool | None = Settings.reduced_precision,
    cudnn_benchmark: bool | None = Settings.cudnn_benchmark,
    imports: str | Path | Sequence[str | Path] = Settings.imports,
    **filters: Any,
) -> "pd.DataFrame":
    """Check and time implementations against a baseline, on the logged calls of some ops.

    Example:
        >>> frame = shapelog.benchmark("aten.mm", lambda a, b: a @ b, models="resnet18", top=1)
        >>> frame[["impl", "status", "median_us", "verdict"]]

    Args:
        ops: Ops, families, globs or signature ids, separated by commas.
        *impls: Callables that take the op's arguments, or IMPLs such as `"sdpa:flash"`. Callables
            are pickled and run in a worker, so that a crash fails only its own row.
        baseline: What the others' speed is compared with. By default it is the recorded op.
        check_against: What your kernels' results are checked against, in place of the recorded
            op. It is for a kernel that is approximate on purpose.
        logs: A file, a folder or `"reference"`. By default, `logs/local` if it holds any logs,
            and otherwise the bundled ones.
        top: Replay only this many signatures, those with the most estimated time.
        cover: Replay only the fewest signatures that make up this share of the estimated time.
        shard: `"I/N"` replays part I of N.
        out: A Parquet file that receives the results as they arrive. If nothing is replayed, a
            file that is already there is kept, and `attrs["tripped_gates"]` says so.
        device: `"cuda"`, `"cpu"` or `"auto"`.
        dtype: A dtype, or its name, to use in place of each call's main one.
        check_only: Check the results and time nothing.
        overwrites: The inputs that your kernels may destroy, by name. `"grad"` is the incoming
            gradient. They are restored outside the timed region.
        on: The card that Triton kernels are compiled for when there is no GPU. By default it is
            the one that each log names.
        in_process: Run in this process, so that a debugger can stop in a kernel. There is then no
            time-out, and a crash ends the process.
        budget: The seconds allowed for the whole replay. Calls that would not fit are skipped.
            The default is 45, or 100 with `check_only`.
        timeout: The seconds, beyond its estimate, after which a call has hung.
        fail_slower: A gate, which trips if a row is slower by more than this percentage.
        min_coverage: A gate, which trips unless each implementation was compared on this share of
            the estimated time. `check_only` and `fail_slower` imply 0.9, and 0 turns that off.
        min_effect: A difference under this percentage is called `same`.
        timer: How a GPU is timed: `"auto"`, `"events"`, `"graph"` or `"profiler"`.
        cold: Whether each call on a GPU starts with a cold L2 cache.
        instructions: Also count CPU instructions with Callgrind, which takes minutes per row.
        threads: The threads that CPU kernels may use.
        seed: The seed of the inputs' values.
        tf32: Whether fp32 matmuls and convolutions may use TF32. None leaves torch's setting.
        reduced_precision: Whether bf16 and fp16 matmuls may add partial sums in their own dtype.
            None leaves torch's setting.
        cudnn_benchmark: Whether cuDNN tries its algorithms. None leaves torch's setting.
        imports: Modules or `.py` files that define ops or input rules.
        **filters: The filters of `shapelog replay`, such as `models`, `mode`, `phase`, `suite`,
            `gpu`, `run`, `input_dtype` and `where`.

    Returns:
        A row for each signature and implementation, with the columns of a results file. Its
        `attrs` describe the environment. `attrs["tripped_gates"]` has a sentence for each gate
        that did not pass.

    Raises:
        ShapeLogError: If an argument is wrong, or the logs or an implementation cannot be loaded.
            A kernel that is wrong or that fails raises nothing: see `status` and `traceback`.
    """
    device, dtype = str(device), dtype and str(dtype)
    if isinstance(imports, str | Path):
        imports = [imports]
    imports = tuple(map(str, imports))
    overwrites = tuple(split_list(overwrites) if isinstance(overwrites, str) else overwrites)
    reference, check_against = check_against, None  # a setting cannot hold a callable
    arguments = locals()
    settings = Settings(**{name: arguments[name] for name in FLAGS})
    if top is not None and top < 1:
        raise ShapeLogError(f"top is {top}; give at least 1")
    selection = selection_of({**filters, "ops": op_text(ops)})
    selected = select(locate(logs), selection)
    calls = choose(selected.call_stats(), selection.ops, top, cover, shard).calls
    named = [_as_impl(impl, settings) for impl in (baseline, *impls)]
    against = () if reference is None else (_as_impl(reference, settings),)
    replay = Replay(calls, named, settings, *against)
    file = None if out is None else ResultsFile(Path(out).expanduser(), replay, selected.path)
    with closing(file.saving() if file else replay.results()) as batches:
        results = replay.in_order(result for batch in batches for result in batch)
    frame = to_table(results).to_pandas()
    tripped = [*tripped_gates(replay, results), *(file.complaints() if file else ())]
    frame.attrs = {**replay.environment, "tripped_gates": tripped}
    return frame


def _as_impl(impl: Callable[..., Any] | str, settings: Settings) -> Impl:
    if isinstance(impl, str):
        return parse_impl(impl)
    name = getattr(impl, "__name__", type(impl).__name__)
    if not callable(impl):
        raise ShapeLogError(f"a {name} is no implementation; pass each callable as an argument")
    if settings.in_process and not settings.instructions:  # Callgrind starts a process
        return Impl(name, "user", impl)
    try:
        return Impl(name, "user", cloudpickle.dumps(impl))
    except Exception as error:  # objects refuse in their own ways
        cause = first_line(error, 120)
        remedy = f"pass 'FILE.py:{name}', or `in_process=True`"
        raise ShapeLogError(f"cannot pickle {name} ({cause}); {remedy}") from error
