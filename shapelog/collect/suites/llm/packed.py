"""torch's products with quantized weights. Each pads its sizes to those that its kernel takes."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from shapelog._torch import llm as private
from shapelog.collect.suites.llm.schemes import WHOLE, Scheme

FP8 = torch.float8_e4m3fn
GROUPED_FP8_MAJORS = (9, 10)  # the compute capabilities on which torch has that kernel
_FP8_BLOCK = 128


def quantize_rows(rows: Tensor, dtype: torch.dtype = FP8) -> tuple[Tensor, Tensor]:
    """Contiguous quantized rows, and the fp32 scale of each: [..., k] and [..., 1]."""
    largest = torch.linalg.vector_norm(rows, torch.inf, -1, keepdim=True, dtype=torch.float32)
    scale = largest.clamp(min=1e-12) / (torch.finfo if dtype == FP8 else torch.iinfo)(dtype).max
    return (rows / scale).to(dtype, memory_format=torch.contiguous_format), scale


@functools.cache
def _scales(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """All layers of one size share these, as each holds the bytes of its checkpoint's own."""
    return torch.full(shape, 2**-6, device=device).to(dtype)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


class Product:
    """`x @ weight.T` for one quantized weight of [n, k]. This class has 8-bit weights alone."""

    alignment = 16  # of k
    weight_dtype = torch.int8
    is_exact = False  # whether the checkpoint's own format is what the kernel reads

    def __init__(self, scheme: Scheme, n: int, k: int, device: torch.device) -> None:
        self.scheme, self.device, self.outputs, self.inputs = scheme, device, n, k
        self.n, self.k = _round_up(n, 16), _round_up(k, self.alignment)
        self.scales = _scales(*self._scale_form(), device)

    def _scale_form(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self.n,), torch.bfloat16

    def _weight_shape(self) -> tuple[int, ...]:
        return self.n, self.k * self.scheme.bits // 8

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        return private.int8_weight_mm(x, weight, self.scales)

    def draw_weight(self, *experts: int) -> Tensor:
        weight = torch.empty(
            *experts, *self._weight_shape(), dtype=self.weight_dtype, device=self.device
        )
        weight.view(torch.uint8).random_(64)  # small numbers, and no NaN, in every format
        return weight

    def padded(self, x: Tensor) -> Tensor:
        x = x.bfloat16()
        return F.pad(x, (0, self.k - self.inputs)) if self.k > self.inputs else x.contiguous()

    def trimmed(self, result: Tensor, dtype: torch.dtype) -> Tensor:
        return (result[:, : self.outputs] if self.n > self.outputs else result).to(dtype)

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.trimmed(self._multiply(self.padded(x), weight), x.dtype)

    def by_expert(self, x: Tensor, weights: tuple[Tensor, ...], loads: list[int]) -> Tensor:
        """torch has no grouped kernel for most formats, so each expert that has rows is a call."""
        busy = [(weight, load) for weight, load in zip(weights, loads, strict=True) if load]
        parts = self.padded(x).split([load for _, load in busy])
        results = map(self._multiply, parts, (weight for weight, _ in busy))
        return self.trimmed(torch.cat(list(results)), x.dtype)


class _Int4(Product):
    alignment = 32
    weight_dtype = torch.int32

    @property
    def _group(self) -> int:
        wanted = max(self.scheme.block[1] or self.k, 32)
        return next(size for size in (256, 128, 64, 32) if size <= wanted and self.k % size == 0)

    def _scale_form(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self.k // self._group, self.n, 2), torch.bfloat16

    def _weight_shape(self) -> tuple[int, ...]:
        tiles = next(count for count in (8, 4, 2) if self.k % (16 * count) == 0)
        return self.n // 8, self.k // (16 * tiles), 32, tiles // 2

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.is_cpu:
            weight = weight.view(torch.uint8).view(self.n, -1)
        return private.int4_weight_mm(x, weight, self.scales)


class _Int8(Product):
    """The inputs are quantized too. The kernel needs over 16 rows."""

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.size(0) <= 16:
            return super()._multiply(x, weight)
        x, scale = quantize_rows(x, torch.int8)
        return (private.int_mm(x, weight.mT) * scale).bfloat16() * self.scales


class Fp8ByRow(Product):
    """The only one that torch also has for a whole layer of experts."""

    weight_dtype = FP8

    @property
    def is_exact(self) -> bool:  # type: ignore[override]
        return self.scheme.block == (1, WHOLE)

    def _scale_form(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (1, self.n), torch.float32

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        x, scale = quantize_rows(x)
        return private.scaled_mm(x, weight.mT, scale, self.scales)

    def expert_scales(self, experts: int) -> Tensor:
        return _scales((experts, self.n), torch.float32, self.device)

    def grouped(self, x: Tensor, weight: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
        rows, scale = quantize_rows(self.padded(x))
        result = private.scaled_grouped_mm(rows, weight.mT, scale.view(-1), scales, offsets)
        return self.trimmed(result, x.dtype)


class _Fp8ByTensor(Product):
    weight_dtype, is_exact = FP8, True

    def _scale_form(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (), torch.float32

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        return private.scaled_mm((x / self.scales).to(FP8), weight.mT, self.scales, self.scales)


class _Fp8ByBlock(Product):
    alignment, weight_dtype, is_exact = _FP8_BLOCK, FP8, True

    def _scale_form(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (-(-self.n // _FP8_BLOCK), self.k // _FP8_BLOCK), torch.float32

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        blocks, scale = quantize_rows(x.view(x.size(0), -1, _FP8_BLOCK))
        by_column = scale.squeeze(2).mT.contiguous().mT
        return private.scaled_mm(blocks.view(x.shape), weight.mT, by_column, self.scales.mT)


class _Fp4(Product):
    """NVFP4. torch cannot round to fp4, so half of the inputs' fp8 bytes stand in for them."""

    alignment, weight_dtype = 64, torch.uint8

    def _scale_form(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (_round_up(self.n, 128) * self.k // 16,), FP8

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        blocks, scale = quantize_rows(x.view(x.size(0), -1, 16))
        halved = blocks.view(torch.uint8).view(x.shape)[:, ::2].contiguous()
        scale = F.pad(scale.squeeze(2), (0, 0, 0, -x.size(0) % 128)).to(FP8).view(-1)
        left, right = (part.view(torch.float4_e2m1fn_x2) for part in (halved, weight))
        return private.scaled_mm(left, right.mT, scale, self.scales)


def nearest_product(scheme: Scheme, device: torch.device, for_experts: bool) -> type[Product]:
    """A card that cannot multiply in a format still reads its weights at their own width."""
    capability = torch.cuda.get_device_capability() if device.type == "cuda" else (0, 0)
    if scheme.bits == 4:
        is_native = scheme.name.endswith("fp4") and scheme.quantizes_inputs
        return _Fp4 if is_native and capability >= (10, 0) else _Int4
    if not scheme.quantizes_inputs or (scheme.name == "fp8" and capability < (8, 9)):
        return Product
    if scheme.name == "int8":
        return _Int8
    if scheme.block == (WHOLE, WHOLE) and not for_experts:
        return _Fp8ByTensor
    by_block = scheme.block == (_FP8_BLOCK, _FP8_BLOCK) and capability[0] == 9
    return _Fp8ByBlock if by_block and not for_experts else Fp8ByRow
