"""Every caveat that a run or a row can have: what was stood in for or lost, and what it affects.

A log stores only the names. To add one, add a member here and a row to its table in the manual.
"""

from collections.abc import Iterable
from enum import Flag, StrEnum, auto


class Bearing(Flag):
    """What a caveat casts doubt on."""

    NOTHING = 0
    TIME = auto()
    MEMORY = auto()
    LACKS_CALLS = auto()  # the log does not hold all of the run's work


_TIME, _MEMORY, _LACKS_CALLS = Bearing.TIME, Bearing.MEMORY, Bearing.LACKS_CALLS


class Caveat(StrEnum):
    """A member is equal to the name that logs store, such as `"partial"`."""

    sentence: str
    bearing: Bearing

    def __new__(cls, name: str, sentence: str, bearing: Bearing = Bearing.NOTHING) -> "Caveat":
        member = str.__new__(cls, name)
        member._value_, member.sentence, member.bearing = name, sentence, bearing
        return member

    # Of harvests and recorded scripts.
    WEIGHTS = ("weights", "Random weights stood in for a checkpoint.")
    CONFIG = (
        "config",
        "The model's config came from shapelog's own table, and was not downloaded.",
    )
    DATA = ("data", "Inputs were generated, in the shapes that the model's code fixes.")
    VALUES = (
        "values",
        "The model read a value that depends on its weights, and got a plausible one. Shapes "
        "that follow from that value are only examples.",
        _TIME | _MEMORY,
    )
    WORKSPACE = ("workspace", "The size of cuDNN's RNN reserve is an estimate.", _MEMORY)
    EXTRA_FORWARD = (
        "extra-forward",
        "torchbench ran one more forward pass, without gradients, in the train step.",
        _TIME,
    )
    BATCH = ("batch", "The batch was halved until it fitted the GPU.", _TIME | _MEMORY)
    SIZES = (
        "sizes",
        "Generated data decided the shapes, and follows the sizes of the real data set.",
        _TIME | _MEMORY,
    )
    PROPOSALS = (
        "proposals",
        "A detector's scores were stood in for, so that its heads see the most boxes that its "
        "config allows.",
        _TIME | _MEMORY,
    )
    SHORTENED = (
        "shortened",
        "A search that untrained weights would never end was stopped early.",
        _TIME | _MEMORY,
    )
    GROUP = (
        "group",
        "The run is one rank of a simulated group, whose collectives move no data.",
        _TIME | _MEMORY,
    )
    PARTIAL = (
        "partial",
        "The script ended early, so its later calls are missing.",
        _TIME | _MEMORY | _LACKS_CALLS,
    )
    SETUP = (
        "setup",
        "The log holds one step together with the script's set-up, so its time is too long. "
        "Record it with `shapelog record --skip 1 --steps 1`.",
        _TIME,
    )
    FAILED = (
        "failed",
        "The last call of this signature raised an error, crashed or never returned.",
    )
    INDUCTOR_OFF = (
        "inductor-off",
        "The program called torch.compile, but ran eagerly instead.",
        _TIME | _MEMORY,
    )
    COMPILED = (
        "compiled",
        "The process used torch.compile, and the log lacks its fused kernels.",
        _TIME | _LACKS_CALLS,
    )
    TUNING = (
        "tuning",
        "Inductor would have timed some choices on a GPU. Padding was chosen by estimate, and a "
        "library's kernel was preferred to a template.",
        _TIME,
    )

    # Of LLMs.
    ROUTING = (
        "routing",
        "Each token's experts were drawn at random, and not chosen by a trained router.",
        _TIME,
    )
    UNFUSED_ATTENTION = (
        "unfused-attention",
        "transformers computes this model's attention as bmm and softmax. Serving engines use "
        "one fused kernel.",
        _TIME | _MEMORY,
    )
    LATENT_CACHE = (
        "latent-cache",
        "transformers expands the latent cache into every head's keys and values at each step. "
        "Serving engines decode on the latent cache itself.",
        _TIME | _MEMORY,
    )
    PARTLY_FP8 = (
        "partly-fp8",
        "Some layers stayed in bf16, because torch has no fp8 kernel for them.",
        _TIME | _MEMORY,
    )
    QUANTIZATION = (
        "quantization",
        "The config asks for quantized weights, which the run did not use.",
        _TIME | _MEMORY,
    )
    NEAREST_KERNEL = (
        "nearest-kernel",
        "torch has no kernel for the checkpoint's own format, so its nearest quantized one ran. "
        "The weights take the checkpoint's memory.",
        _TIME,
    )

    # Of imports.
    STRIDES = (
        "strides",
        "The source lacks strides, so tensors were taken to be contiguous.",
        _TIME,
    )
    DTYPES = (
        "dtypes",
        "The source lacks some dtypes, so they were taken from nearby calls.",
        _TIME,
    )
    DEVICE = (
        "device",
        "The source lacks devices, so every tensor was taken to be on the run's device.",
        _TIME,
    )
    ALIASING = (
        "aliasing",
        "The source does not say which arguments share memory, so none were taken to.",
    )
    INFERRED = ("inferred", "The outputs were worked out, and not recorded.")
    OUTPUTS = ("outputs", "The outputs are unknown, and as a rule so are the bytes moved.", _TIME)
    SCALARS = ("scalars", "A tensor with no dimensions may have been a Python number.")
    ARGUMENTS = (
        "arguments",
        "The source lacks an argument, so the call may not be possible to rebuild.",
        _TIME,
    )
    ROUNDED = ("rounded", "The source printed floats to six digits.")
    SCHEMA = (
        "schema",
        "The importing torch did not know the op's arguments, so they go by position.",
    )
    SYNTHETIC = ("synthetic", "BackendBench made the call up, and no model made it.", _TIME)
    COUNTS = (
        "counts",
        "The source does not count calls, so each of its lines counts as one.",
        _TIME,
    )
    BENCHMARKED = (
        "benchmarked",
        "The time comes from another tool's benchmark, on a card that it does not name.",
        _TIME,
    )
    INCOMPLETE = (
        "incomplete",
        "Over 1% of the trace's GPU time is in no row, as happens with CUDA graphs.",
        _TIME | _LACKS_CALLS,
    )
    PARTLY_TIMED = (
        "partly-timed",
        "The trace saw the kernels of only some calls, and the time is their mean.",
        _TIME,
    )
    KERNEL_ONLY = ("kernel-only", "No op launched this kernel, so it has no shapes.", _TIME)


def bearing_on(names: Iterable[str], figures: Bearing) -> list[Caveat]:
    """Those of these caveats that cast doubt on any of `figures`, in the order of `Caveat`."""
    present = set(names)
    return [caveat for caveat in Caveat if caveat in present and caveat.bearing & figures]
