"""Which family each op belongs to."""

import fnmatch
import functools
import re

# Globs over aten op names. The first family that matches wins.
_MEMBERS = {
    "gemm": """mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation _int_mm _scaled_mm*
        _grouped_mm _scaled_grouped_mm* _weight_int?pack_mm*""",
    "conv": """convolution convolution_backward _convolution *convolution_overrideable
        cudnn_convolution* miopen_*convolution* mkldnn_convolution _conv_depthwise2d conv_tbc
        conv_depthwise3d slow_conv* _slow_conv*""",
    "sdpa": """_scaled_dot_product_* scaled_dot_product_attention _flash_attention_*
        _efficient_attention_* _cudnn_attention_*""",
    "rnn": "_cudnn_rnn* miopen_rnn* mkldnn_rnn_layer* _thnn_fused_*_cell*",
    "foreach": "_foreach_* _fused_adam* _fused_sgd _fused_adagrad _amp_foreach_*",
    "norm": "*batch_norm* *layer_norm* *group_norm* *rms_norm* _weight_norm*",
    "softmax": "*softmax*",
    "pool": "*pool?d*",
    "upsample": "*upsample_* grid_sampler* cudnn_grid_sampler*",
    "embedding": "*embedding*",
    "loss": "*_loss *_loss_* *_loss2d_* binary_cross_entropy*",
    "view": """alias as_strided detach diagonal expand lift_fresh permute select slice split
        split_with_sizes squeeze t transpose unbind unfold unsqueeze view view_as_complex
        view_as_real _unsafe_view _reshape_alias unsafe_split unsafe_split_with_sizes _conj
        _neg_view _indices _values indices values crow_indices col_indices ccol_indices
        row_indices reshape narrow chunk""",
    "index": """index index_* _index_put_impl _unsafe_index* gather scatter scatter_*
        masked_scatter* masked_select take put nonzero* select_backward slice_backward *_scatter
        repeat_interleave searchsorted bucketize""",
    "copy": """copy _to_copy clone cat stack repeat flip roll *_pad_nd *_pad?d* tril triu im2col
        col2im pixel_*shuffle *_copy _local_scalar_dense unfold_backward as_strided_backward
        diagonal_backward""",
    "random": """rand* bernoulli uniform normal exponential multinomial poisson native_dropout*
        _fused_dropout cauchy geometric log_normal""",
    "factory": """empty* zeros* ones* full* new_* arange linspace logspace eye scalar_tensor fill
        zero""",
    "reduction": """sum nansum mean prod amax amin aminmax max min argmax argmin all any var std
        var_mean std_mean norm linalg_vector_norm logsumexp cumsum cumprod cummax cummin sort
        topk kthvalue median mode _unique* unique_* count_nonzero bincount histc""",
    "pointwise": """abs add addcdiv addcmul sub rsub mul div floor_divide neg pow sqrt rsqrt exp
        exp2 expm1 log log2 log10 log1p logit sin cos tan sinh cosh asin acos atan atan2
        erf erfc erfinv
        reciprocal sign sgn floor ceil round trunc frac fmod remainder clamp clamp_min clamp_max
        maximum minimum lerp where masked_fill eq ne lt le gt ge isnan isinf isneginf isposinf
        nan_to_num logical_* bitwise_* relu* threshold* gelu* silu* mish* elu* celu glu* sigmoid*
        tanh* hard* leaky_relu* _prelu_kernel* softplus* softshrink* log_sigmoid_*""",
}
FAMILIES = (*_MEMBERS, "other")


@functools.cache
def _pattern(family: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, _MEMBERS[family].split())))


@functools.cache
def family_of(op: str) -> str:
    """The family of an overload such as `aten.mm.default`; in-place forms go with their op."""
    namespace, _, rest = op.partition(".")
    if namespace != "aten":
        return "other"
    name, _, overload = rest.partition(".")
    if name in ("max", "min") and overload == "other":
        return "pointwise"
    name = name.removesuffix("_")
    return next((family for family in _MEMBERS if _pattern(family).match(name)), "other")
