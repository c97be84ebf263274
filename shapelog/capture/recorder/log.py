"""`ShapeLog`: the recorder as users meet it."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from shapelog._torch.modes import dispatch_modes
from shapelog._util.atomic import prepare_file
from shapelog._util.globs import split_list
from shapelog.capture.compiled.watch import COMPILER
from shapelog.capture.recorder.mode import Recorder
from shapelog.capture.recorder.provenance import describe_run
from shapelog.capture.recorder.summary import readable
from shapelog.core.ops import op_matcher
from shapelog.core.ops.names import op_text
from shapelog.core.run import is_simulated_process


class ShapeLog(Recorder):
    """Counts the operator calls made inside a `with` block.

    The thread that enters the block is recorded, along with autograd's threads. Results and the
    random stream are unchanged. `logs` gives the counts so far, by op and signature.

    Example:
        >>> with ShapeLog("mine.parquet", specific_ops=["gemm"]) as log:
        ...     model(inputs).sum().backward()
        >>> log.logs["aten.mm.default"].most_common(3)

    Args:
        log_path: Where to save the counts as Parquet on exit. If the block raises, the log is
            marked `partial`. It then goes to `_partial/` beside the path if a whole log is there.
        specific_ops: Record only these: ops from `torch.ops`, or names such as `"mm"` or `"sdpa"`.
        values: Whether to keep what rebuilding needs to know of the inputs' values: a summary of
            each integer and boolean tensor, the structure of attention masks, and group sizes.
        fused: Whether to find fused patterns too, such as RMSNorm. They are saved beside the
            calls, and `logs["fused.rms_norm"]` gives them. Iterating over `logs` does not.
        regions: Classes of modules, or their names. Each call of such a module is logged as a
            region too, such as `"region.LlamaMLP"`.
        origins: Whether to count each call by its module and source line, as `explain` and the
            filter `module` need. Without it, a row names only the module of its first call.

    Raises:
        ShapeLogError: On entry, if `log_path` cannot be written.
    """

    def __init__(
        self,
        log_path: str | os.PathLike[str] | None = None,
        specific_ops: Iterable[Any] | str | None = None,
        *,
        values: bool = True,
        fused: bool = False,
        regions: Iterable[type | str] | type | str = (),
        origins: bool = False,
    ) -> None:
        self._op_names = _op_names(specific_ops)
        wanted = None
        if self._op_names is not None:
            wanted = op_matcher(self._op_names) if self._op_names else lambda _: False
        simulators = (mode.peek for mode in dispatch_modes() if hasattr(mode, "peek"))
        peek = next(simulators, None if is_simulated_process() else readable) if values else None
        classes = [regions] if isinstance(regions, type | str) else regions
        names = split_list(",".join(getattr(kind, "__name__", str(kind)) for kind in classes))
        super().__init__(wanted, peek, fused, names, origins)
        self._path = None if log_path is None else Path(log_path).expanduser().absolute()

    def __enter__(self) -> Self:
        if self._path is not None:
            prepare_file(self._path)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        error = exception[1]
        is_whole = error is None or (isinstance(error, SystemExit) and not error.code)
        if self._path is not None:
            caveats = {"compiled": COMPILER.misfit, "partial": not is_whole}
            self._save(self._path, tuple(name for name in caveats if caveats[name]))
        if COMPILER.misfit:
            remedy = "use torch.compiler.set_stance('force_eager') to record every call"
            warnings.warn(
                f"Inductor's kernels may be missing, as {COMPILER.misfit}; {remedy}", stacklevel=2
            )

    def _save(self, path: Path, caveats: tuple[str, ...]) -> None:
        from shapelog.store.replacing import save_log  # pyarrow takes a while to import

        entries = self.entries()
        execution = "simulated" if is_simulated_process() else "real"
        known = {"suite": "user", "model": path.stem, "ops": self._op_names, "caveats": caveats}
        saved = save_log(path, describe_run(entries, execution=execution, **known), entries)
        if saved != path:
            warnings.warn(f"kept {path}; the block raised, and its log is {saved}", stacklevel=3)


def _op_names(ops: Any) -> str | None:
    if ops is None or isinstance(ops, str):
        return ops
    if callable(ops):  # one op
        return op_text(ops)
    return ",".join(sorted(map(op_text, ops)))
