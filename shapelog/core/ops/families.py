"""Every family of ops. One that has rules of its own has a file of its own."""

import functools

from shapelog.core.ops.attention import SDPA
from shapelog.core.ops.collective import COLLECTIVE
from shapelog.core.ops.conv import CONV
from shapelog.core.ops.copies import COPY
from shapelog.core.ops.embedding import EMBEDDING
from shapelog.core.ops.family import Family
from shapelog.core.ops.foreach import FOREACH
from shapelog.core.ops.gemm import GEMM
from shapelog.core.ops.index import INDEX
from shapelog.core.ops.inductor import INDUCTOR
from shapelog.core.ops.loss import LOSS
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.regions import FUSED, MODULE
from shapelog.core.ops.rnn import RNN
from shapelog.core.ops.triton import TRITON

# Logs are stamped with this, and those with a lower stamp are derived again when read. Raise it
# with any change to an op's family, sizes, FLOPs or bytes.
RULES_VERSION = 4

_VIEWS = """alias as_strided detach diagonal expand lift_fresh permute select slice split
    split_with_sizes squeeze t transpose unbind unfold unsqueeze view view_as_complex view_as_real
    _unsafe_view _reshape_alias unsafe_split unsafe_split_with_sizes _conj _neg_view _indices
    _values indices values crow_indices col_indices ccol_indices row_indices reshape narrow chunk"""
_RANDOM = """rand* bernoulli uniform normal exponential multinomial poisson native_dropout*
    _fused_dropout cauchy geometric log_normal"""
_FACTORIES = "empty* zeros* ones* full* new_* arange linspace logspace eye scalar_tensor fill zero"
_POINTWISE = """abs add addcdiv addcmul sub rsub mul div floor_divide neg pow sqrt rsqrt exp exp2
    expm1 log log2 log10 log1p logit sin cos tan sinh cosh asin acos atan atan2 erf erfc erfinv
    reciprocal sign sgn floor ceil round trunc frac fmod remainder clamp clamp_min clamp_max maximum
    minimum max.other min.other lerp where masked_fill eq ne lt le gt ge isnan isinf isneginf
    isposinf nan_to_num logical_* bitwise_* relu* threshold* gelu* silu* mish* elu* celu glu*
    sigmoid* tanh* hard* leaky_relu* _prelu_kernel* softplus* softshrink* log_sigmoid_*"""
_REDUCTIONS = """sum nansum mean prod amax amin aminmax max min argmax argmin all any var std
    var_mean std_mean norm linalg_vector_norm logsumexp cumsum cumprod cummax cummin sort topk
    kthvalue median mode _unique* unique_* count_nonzero bincount histc"""

# An op belongs to the first family that has it as a member.
_IN_ORDER = (
    FUSED,
    MODULE,
    TRITON,
    INDUCTOR,
    COLLECTIVE,
    GEMM,
    CONV,
    SDPA,
    RNN,
    FOREACH,
    Family("norm", OpSet("*batch_norm* *layer_norm* *group_norm* *rms_norm* _weight_norm*")),
    Family("softmax", OpSet("*softmax*")),
    Family("pool", OpSet("*pool?d*")),
    Family("upsample", OpSet("*upsample_* grid_sampler* cudnn_grid_sampler*")),
    EMBEDDING,
    LOSS,
    Family("view", OpSet(_VIEWS)),
    INDEX,
    COPY,
    Family("random", OpSet(_RANDOM)),
    Family("factory", OpSet(_FACTORIES)),
    Family("pointwise", OpSet(_POINTWISE)),
    Family("reduction", OpSet(_REDUCTIONS)),
    Family("other", OpSet("*::*")),
)
FAMILIES = {family.name: family for family in _IN_ORDER}


@functools.cache
def family_record(op: str) -> Family:
    """The family of an overload such as `aten.mm.default`; in-place forms go with their op."""
    return next(family for family in _IN_ORDER if op in family.members)


def family_of(op: str) -> str:
    """The name of an overload's family, such as `gemm`."""
    return family_record(op).name
