"""What torch's errors mean, where only their wording tells. A test provokes each kind."""

import re

_NO_META_KERNEL = re.compile(
    r"meta (tensor|kernel|function)|'Meta' backend|fake impl|abstract impl|fake_device"
    r"|DynamicOutputShape|DataDependentOutput|UnsupportedOperator|data-dependent",
    re.IGNORECASE,
)
_CUDA_LIBRARY = re.compile(
    r"CUDA (driver )?error|CUBLAS_STATUS|cuDNN (Frontend )?error|CUDNN_STATUS|cusolver error"
    r"|cuFFT error|undefined symbol|cutlass cannot|unable to find an engine",
    re.IGNORECASE,
)
_NO_GPU = re.compile(
    r"no NVIDIA driver|driver version is insufficient|No CUDA GPUs|no CUDA-capable device"
    r"|not compiled with (CUDA|cuDNN)|Cannot access accelerator|pin_memory=True requires"
    r"|Need to provide pin_memory allocator",
    re.IGNORECASE,
)
_DEVICE_LIMIT = re.compile(
    r"not implemented for|not supported on CPU|mixed dtype|expected scalar type|Could not run"
    # CUDA's flash, cuDNN and efficient attention, given a dtype that they lack.
    r"|only support fp16 and bf16|only supports float16 and bfloat16|no kernel found to launch"
    # The CPU's fp8 product, given a scale for each block or row.
    r"|Invalid scaling configuration|only supports per-tensor scaling"
)
_NO_KERNEL = re.compile(r"not implemented for '|Could not run '")
_CARD_LACKS = re.compile(
    # torch's own checks of the card, and those of the cuDNN front end that it carries.
    r"(only supported|supported only|not supported|requires|doesn't support)"
    r".{0,60}compute capability|only supports (Ampere|gpu architectures)|requires SM\d+"
    r"|(only|not) supported (on|in|for) (CUDA for )?(Hopper|Blackwell|SM ?\d|B200|ROCm|gfx)"
    r"|not currently supported on your device|supports nested tensors on SM"
    r"|on SM [\d./x]+ does not support|on gpu architectures in the range"
    # The runtime and the libraries, when they hold no code for the card.
    r"|no kernel image is available|no kernel found to launch|_STATUS_ARCH_MISMATCH"
    r"|hipErrorNoBinaryForGpu"
    # Triton and ptxas, given a dtype or an instruction of a later card.
    r"|not supported in this architecture|requires \.target sm_",
    re.IGNORECASE,
)
_NO_ATTENTION_BACKEND = re.compile(r"No (available kernel|viable backend)")
_ABOUT_OTHER_BACKENDS = re.compile(r"not used because|runtime disabled")


def is_device_limit(error: Exception) -> bool:
    """Whether a kernel refused a call that is valid on another device, or in another dtype."""
    return bool(_DEVICE_LIMIT.search(str(error)))


def card_lacks_op(error: BaseException) -> bool:
    """Whether a valid call was refused because it needs another generation or make of GPU."""
    return bool(_CARD_LACKS.search(str(error)))


def lacks_kernel(error: BaseException) -> bool:
    """Whether torch has no kernel for a call's dtype or backend."""
    return bool(_NO_KERNEL.search(str(error)))


def lacks_attention_backend(error: Exception) -> bool:
    """Whether none of the backends that are switched on can serve a call of attention."""
    return bool(_NO_ATTENTION_BACKEND.search(str(error)))


def is_about_other_backends(warning: str) -> bool:
    """Whether a warning that comes with that error gives no reason for it."""
    return bool(_ABOUT_OTHER_BACKENDS.search(warning))


def lacks_gpu(error: Exception) -> bool:
    """Whether a call on CPU tensors needs a GPU all the same, as pinning memory does."""
    return bool(_NO_GPU.search(str(error)))


def lacks_meta_kernel(error: Exception) -> bool:
    """Whether inferring failed for want of a way to do it, not because the call is wrong."""
    described = f"{type(error).__name__} {error}"
    return isinstance(error, NotImplementedError) or bool(_NO_META_KERNEL.search(described))


def is_cuda_library_error(error: Exception) -> bool:
    """Whether the runtime or one of NVIDIA's libraries failed, and not one of torch's checks."""
    return isinstance(error, RuntimeError) and bool(_CUDA_LIBRARY.search(str(error)))


def lacks_derivative(error: Exception) -> bool:
    """Whether autograd has no formula for one of the calls that it is to differentiate."""
    return re.search(r"derivative for .* is not implemented", str(error)) is not None
