"""The GPUs that shapelog knows, with their datasheet rates.

Rates are dense: NVIDIA's headline figures assume sparsity, and are twice these. GeForce rates are
those with fp32 accumulation, which torch uses, and are half the rates with fp16 accumulation.
"""

import functools
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from shapelog._util.errors import ShapeLogError, first_line, unknown

# The key of `Card.tflops` for each dtype that does not go by its own short name.
_RATE_NAMES = {
    "f16": "bf16",
    "f8e4m3fn": "f8",
    "f8e5m2": "f8",
    "f4e2m1fnx2": "f4",
    "u8": "i8",
    "c64": "f32",
    "c128": "f64",
}


@dataclass(frozen=True)
class Card:
    """One model of GPU."""

    name: str  # as `torch.cuda.get_device_name` gives it
    sm: int  # the compute capability: 90 is 9.0
    processors: int  # streaming multiprocessors
    gib: float  # of memory
    gb_per_second: float  # of memory bandwidth
    l2_mib: float
    tflops: Mapping[str, float] = field(hash=False)  # on tensor cores, apart from f32
    link_gb_per_second: float = 32  # one way, to the node's other GPUs; PCIe 4 without NVLink
    network_gb_per_second: float = 25  # one way, for each GPU, to other nodes
    clock: float = 1.0  # the share of the datasheet's clock that it keeps up under load

    def peak_flops(self, dtype: str, tf32: bool = False) -> float | None:
        """FLOP/s of a GEMM on a dtype such as `bf16`, or None if the card has no rate for it."""
        name = _RATE_NAMES.get(dtype, dtype)
        if name == "f32" and tf32:
            name = "tf32"
        if name not in self.tflops:
            return None
        return self.tflops[name] * 1e12

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block of threads can have."""
        return 1024 * {70: 96, 75: 64, 80: 163, 90: 227, 100: 227, 103: 227}.get(self.sm, 99)

    @property
    def bytes_per_second(self) -> float:
        return self.gb_per_second * 1e9


_HOPPER_SXM = {"f64": 67, "f32": 67, "tf32": 494.5, "bf16": 989, "f8": 1978, "i8": 1978}

# Each key is also a simulated device, `sim:KEY`.
CARDS = {
    "a100": Card(
        "NVIDIA A100-SXM4-80GB",
        sm=80,
        processors=108,
        gib=80,
        gb_per_second=2039,
        l2_mib=40,
        tflops={"f64": 19.5, "f32": 19.5, "tf32": 156, "bf16": 312, "i8": 624},
        link_gb_per_second=300,
    ),
    "h100": Card(
        "NVIDIA H100 80GB HBM3",
        sm=90,
        processors=132,
        gib=80,
        gb_per_second=3350,
        l2_mib=50,
        tflops=_HOPPER_SXM,
        link_gb_per_second=450,
        network_gb_per_second=50,
    ),
    "h200": Card(
        "NVIDIA H200",
        sm=90,
        processors=132,
        gib=141,
        gb_per_second=4800,
        l2_mib=60,
        tflops=_HOPPER_SXM,
        link_gb_per_second=450,
        network_gb_per_second=50,
    ),
    "b200": Card(
        "NVIDIA B200",
        sm=100,
        processors=148,
        gib=180,
        gb_per_second=7700,
        l2_mib=126,
        tflops={
            "f64": 37,
            "f32": 75,
            "tf32": 1100,
            "bf16": 2250,
            "f8": 4500,
            "i8": 4500,
            "f4": 9000,
        },
        link_gb_per_second=900,
        network_gb_per_second=50,
    ),
    "l40s": Card(
        "NVIDIA L40S",
        sm=89,
        processors=142,
        gib=45,
        gb_per_second=864,
        l2_mib=96,
        tflops={"f64": 1.4, "f32": 91.6, "tf32": 183, "bf16": 362.05, "f8": 733, "i8": 733},
    ),
    "rtx4090": Card(
        "NVIDIA GeForce RTX 4090",
        sm=89,
        processors=128,
        gib=24,
        gb_per_second=1008,
        l2_mib=72,
        tflops={"f64": 1.29, "f32": 82.6, "tf32": 82.6, "bf16": 165.2, "f8": 330.3, "i8": 660.6},
    ),
    "rtx5090": Card(
        "NVIDIA GeForce RTX 5090",
        sm=120,
        processors=170,
        gib=32,
        gb_per_second=1792,
        l2_mib=96,
        tflops={
            "f64": 1.64,
            "f32": 104.8,
            "tf32": 104.8,
            "bf16": 209.5,
            "f8": 419,
            "i8": 838,
            "f4": 1676,
        },
        link_gb_per_second=64,
    ),
}

CARDS["a100-40gb"] = replace(
    CARDS["a100"], name="NVIDIA A100-SXM4-40GB", gib=40, gb_per_second=1555
)
# Other builds of the same chips, which logs and real machines name, but which are not simulated.
_VARIANTS = (
    replace(
        CARDS["a100"],
        name="NVIDIA A100-PCIE-40GB",
        gib=40,
        gb_per_second=1555,
        link_gb_per_second=32,
    ),
    replace(CARDS["a100"], name="NVIDIA A100 80GB PCIe", gb_per_second=1935, link_gb_per_second=32),
    replace(
        CARDS["h100"],
        name="NVIDIA H100 PCIe",
        processors=114,
        gb_per_second=2000,
        link_gb_per_second=64,
        tflops={"f64": 51, "f32": 51, "tf32": 378, "bf16": 756, "f8": 1513, "i8": 1513},
    ),
)


@functools.cache
def card_named(device_name: str | None) -> Card | None:
    """The card of a device name such as `NVIDIA H200`, or None if its rates are not known.

    The whole name must match, since an `H100 NVL` or an `RTX 4090 Laptop GPU` has other rates.
    """
    wanted = _plain(device_name or "")
    return next(
        (card for card in (*CARDS.values(), *_VARIANTS) if _plain(card.name) == wanted), None
    )


def _plain(device_name: str) -> str:
    """Older drivers leave the maker out of the name."""
    return device_name.strip().lower().removeprefix("nvidia ")


def short_name(card: Card) -> str:
    """As `--on` names it, if it can."""
    return next((key for key, known in CARDS.items() if known == card), card.name)


def find_card(name: str) -> Card:
    """The card that `--on` names: a key of `CARDS`, or a TOML file of datasheet rates."""
    if name.lower() in CARDS:
        return CARDS[name.lower()]
    path = Path(name).expanduser()
    if path.suffix.lower() != ".toml" and not path.is_file():
        raise unknown("card", name, CARDS, "or give a TOML file of datasheet rates")
    try:
        return _from_datasheet(path, tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        remedy = f"give a UTF-8 TOML file with {', '.join(_REQUIRED_KEYS)}"
        raise ShapeLogError(f"cannot read {path} ({first_line(error, 120)}); {remedy}") from error


_RATE_KEYS = {
    "bf16_tflops": "bf16",
    "fp8_tflops": "f8",
    "fp4_tflops": "f4",
    "int8_tflops": "i8",
    "tf32_tflops": "tf32",
    "fp32_tflops": "f32",
    "fp64_tflops": "f64",
}
_REQUIRED_KEYS = ("bf16_tflops", "tb_per_s", "gib")
_OPTIONAL_KEYS = (
    *("name", "card", "sm", "processors", "l2_mib"),
    *("link_gb_per_s", "network_gb_per_s", "sustained_clock"),
)


def _from_datasheet(path: Path, sheet: dict) -> Card:
    """What the sheet leaves out is as on the known card with the nearest bf16 rate, to scale."""
    keys = dict.fromkeys((*_REQUIRED_KEYS, *_OPTIONAL_KEYS, *_RATE_KEYS))
    for key, value in sheet.items():
        if key not in keys:
            raise unknown("key", key, keys, f"{path} needs {', '.join(_REQUIRED_KEYS)}")
        is_positive = type(value) in (int, float) and 0 < value < math.inf
        if key not in ("name", "card") and not is_positive:
            raise ValueError(f"{key} is not a positive number")
    for key in _REQUIRED_KEYS:
        if key not in sheet:
            raise ValueError(f"it lacks {key}")

    if sheet.get("sustained_clock", 1) > 2:
        raise ValueError("sustained_clock is no share of the datasheet's clock, as 0.8 is")
    bf16 = sheet["bf16_tflops"]
    nearest = min(CARDS.values(), key=lambda card: abs(math.log(card.tflops["bf16"] / bf16)))
    scale = bf16 / nearest.tflops["bf16"]
    tflops = {dtype: nearest.tflops[dtype] * scale for dtype in ("f64", "f32", "tf32")}
    return Card(
        str(sheet.get("name") or sheet.get("card") or path.stem),
        sm=sheet.get("sm", nearest.sm),
        processors=sheet.get("processors", nearest.processors),
        gib=sheet["gib"],
        gb_per_second=sheet["tb_per_s"] * 1000,
        l2_mib=sheet.get("l2_mib", nearest.l2_mib),
        tflops=tflops | {dtype: sheet[key] for key, dtype in _RATE_KEYS.items() if key in sheet},
        link_gb_per_second=sheet.get("link_gb_per_s", nearest.link_gb_per_second),
        network_gb_per_second=sheet.get("network_gb_per_s", nearest.network_gb_per_second),
        clock=sheet.get("sustained_clock", 1.0),
    )
