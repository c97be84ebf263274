"""Facts about ops that cut across families. Ask with `op in traits.OVERWRITES_SELF`."""

from shapelog.core.ops.members import OpSet

# What these find in `self` is never read, and is often uninitialised memory.
OVERWRITES_SELF = OpSet(
    """copy_ fill_ zero_ random_ uniform_ normal_ bernoulli_ exponential_ cauchy_ geometric_
    log_normal_ _foreach_copy_ _foreach_zero_"""
)
# These change which memory `self` refers to, and neither read nor write its elements.
REBINDS_SELF = OpSet("resize_ resize_as_ set_")
# These only allocate. They launch no kernel, and their results hold whatever was there before.
ALLOCATES_ONLY = OpSet("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
# These take the shape, dtype or device of `self`, and none of its elements.
READS_ONLY_LAYOUT = OpSet(
    """empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty
    new_empty_strided new_zeros new_ones new_full fill zero copy uniform normal_functional random
    bernoulli.p exponential cauchy geometric log_normal"""
)
# These work on the host, with sizes, streams or autograd's records, and launch no kernel.
BOOKKEEPING = OpSet(
    """record_stream is_same_size is_pinned is_set_to sym_size sym_stride sym_numel
    sym_storage_offset _has_same_storage_numel _fused_sdp_choice _nnz sparse_dim dense_dim
    is_coalesced sym_constrain_range* _assert_scalar _assert_tensor_metadata lift _make_dual
    _fw_primal _lazy_clone _nested_get_* _nested_view_from_* _nested_tensor_size
    _nested_tensor_strides _nested_tensor_storage_offsets _use_cudnn_ctc_loss profiler::* prim::*
    streams::* debug_mode_ops::* *c10d*::wait_tensor* *c10d*::_wrap_tensor_autograd
    c10d::monitored_barrier inductor::resize_storage_bytes inductor::_reinterpret_tensor
    inductor::_alloc_from_pool"""
)
# These have no family with rules, but do little arithmetic, so their traffic gives their time.
BOUND_BY_MEMORY = OpSet(
    """__?shift__ __i?shift__ _add_relu _aminmax _amp_update_scale _assert_async _chunk_cat _stack
    _conj_physical conj_physical _copy_from* *fake_quantize_* _fused_moving_avg_obs_fq_helper*
    _is_all_true _is_any_true *logcumsumexp _masked_scale _pack_padded_sequence _unsafe_masked_*
    _transform_bias_rescale_qkv _nested_from_padded* _nested_tensor_from_mask* to_padded_tensor
    _jagged_to_padded_dense_forward _padded_dense_to_jagged_forward _linalg_check_errors acosh
    asinh atanh addr *affine_grid_generator* allclose equal angle *_window block_diag diag_embed
    channel_shuffle complex polar copysign deg2rad rad2deg dequantize quantize_per_* digamma lgamma
    dist fmax fmin frexp ldexp heaviside hypot i0 isin linalg_cross linalg__powsum logaddexp*
    logit_backward nextafter normal_functional range renorm rot90 rrelu_with_noise* signbit sinc
    special_entr special_erfcx special_i0e special_i1* special_*ndtr* special_xlog1py xlogy trace
    tri?_indices *segment_reduce* fsdp::copy
    inductor::accumulate_grad triton::triton_poi_* triton::triton_red_*
    triton::triton_per_* triton::triton_for_* inductor::triton_poi_* inductor::triton_red_*
    inductor::triton_per_* inductor::triton_for_* inductor::triton_spl_* inductor::cpp_*"""
)
# These pass tensors between the ranks of a group.
COLLECTIVES = OpSet("*c10d*::* _dtensor::*")

# These backward ops need only the sizes of the forward pass's input.
READS_ONLY_SIZES = OpSet(
    """*avg_pool?d_backward *max_pool?d_with_indices_backward adaptive_max_pool?d_backward
    fractional_max_pool?d_backward *_pad?d_backward nll_loss_backward nll_loss2d_backward"""
)
# These read no more of their first argument than they return.
GATHERS = OpSet(
    """embedding index _unsafe_index index_select gather take narrow_copy select_copy slice_copy
    diagonal_copy as_strided_copy"""
)
# The overloads whose last arguments only receive the results, as `out=` does.
OUT_VARIANTS = OpSet(
    """*.out *.out_* *.*_out *.output *.grad_input *.values
    *.values_stable *.dim_values max.dim_max min.dim_min xlogy.Out* geqrf.a *svd.U
    triangular_solve.X linalg_inv_ex.inverse linalg_cholesky_ex.L _linalg_*.result
    _linalg_slogdet.sign linalg_eigh.eigvals _linalg_eigh.eigenvalues"""
)
# What an attention kernel saves for its backward pass is all that these return.
RETURNS_ONLY_SAVED = OpSet(
    "_flash_attention_forward_no_dropout_inplace torch_attn::_varlen_attn_out"
)
