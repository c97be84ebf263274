"""Each kind of error that is known by its wording is provoked here, so that a new torch shows."""

import mmap
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from shapelog._torch import error_wordings, internals


def raised(function):
    with pytest.raises(Exception) as caught:
        function()
    return caught.value


def under_fake_tensors(function):
    with internals.fake_mode():
        return raised(function)


def test_a_missing_meta_kernel_is_told_from_a_wrong_call():
    x = torch.ones(3, 4, device="meta")
    missing = [raised(x.nonzero), raised(x.sum().item), raised(lambda: x[x > 0])]
    missing += [under_fake_tensors(lambda: torch.ones(3).nonzero())]
    missing += [under_fake_tensors(lambda: torch.ones(3).sum().item())]
    assert all(map(error_wordings.lacks_meta_kernel, missing))
    assert not error_wordings.lacks_meta_kernel(raised(lambda: x @ x))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu():
    assert error_wordings.lacks_gpu(raised(lambda: torch.ops.aten._pin_memory(torch.ones(1))))
    assert error_wordings.lacks_gpu(raised(lambda: torch.empty(1, pin_memory=True)))
    assert not error_wordings.lacks_gpu(raised(lambda: torch.ones(2) + torch.ones(3)))


def test_a_limit_of_the_device_is_told_from_a_wrong_call():
    x = torch.ones(4, 4, dtype=torch.bfloat16)
    assert error_wordings.is_device_limit(raised(lambda: torch.linalg.cholesky(x)))
    assert not error_wordings.is_device_limit(raised(lambda: x @ x[:3]))
    only_on_a_gpu = RuntimeError("FlashAttention only support fp16 and bf16 data type")
    assert error_wordings.is_device_limit(only_on_a_gpu)


@pytest.mark.filterwarnings("ignore")
def test_a_missing_attention_backend():
    q, attend = torch.ones(1, 1, 2, 8), torch.nn.functional.scaled_dot_product_attention
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert error_wordings.lacks_attention_backend(raised(lambda: attend(q, q, q)))
    assert not error_wordings.lacks_attention_backend(raised(lambda: attend(q, q[..., :3], q)))


def test_a_missing_kernel_is_told_from_a_models_refusal():
    ids = torch.arange(4)
    assert error_wordings.lacks_kernel(raised(lambda: ids.softmax(0)))
    assert error_wordings.lacks_kernel(raised(lambda: ids.to_sparse().cumsum(0)))
    assert not error_wordings.lacks_kernel(NotImplementedError("Training is not implemented."))


# No error of these can be provoked without the card, so each is looked up in torch's own library.
CARD_REFUSALS = [
    "FlashAttention only supports Ampere GPUs or newer.",
    "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0",
    "torch._scaled_grouped_mm is only supported on CUDA devices with compute capability",
    "Rowwise scaling is not currently supported on your device",
    "scaling only supported in CUDA for SM90",
    "MXFP4 scaling only supported in CUDA for B200/B300",
    "Supported only on GPUs with compute capability 8.x",
    "SDPA FP16/BF16 requires SM80 (Ampere) or newer architecture",
    "cuFFT doesn't support bfloat16 with compute capability less than SM_80",
    "cutlassF: no kernel found to launch!",
    "CUBLAS_STATUS_ARCH_MISMATCH",
]


def test_an_op_that_the_card_lacks_is_told_from_a_fault():
    assert all(error_wordings.card_lacks_op(ValueError(text)) for text in CARD_REFUSALS)
    x = torch.ones(4, 4)
    faults = [raised(lambda: x @ x[:3]), RuntimeError("CUDA error: an illegal memory access")]
    faults += [RuntimeError("LocalAttention only supported in causal mode")]
    assert not any(map(error_wordings.card_lacks_op, faults))


@pytest.mark.slow
@pytest.mark.skipif(not torch.version.cuda or torch.__version__ < "2.14", reason="another torch")
def test_those_refusals_are_torchs_own_words():
    path = Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library:
        assert [text for text in CARD_REFUSALS if library.find(text.encode()) < 0] == []
