"""Exported programs name these schemas. One may gain trailing arguments with defaults, and nothing else."""

import pytest
import torch

from vitops.testing._samples import op_names

expecttest = pytest.importorskip("expecttest")


def test_schemas():
    schemas = "\n".join(str(getattr(torch.ops.vitops, name).default._schema) for name in op_names())
    expecttest.assert_expected_inline(
        schemas,
        """\
vitops::cached_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? lengths, Tensor? starts=None, float? scale=None, bool causal=False, int[2]? window=None, float? softcap=None) -> Tensor
vitops::grid_bias_attention(Tensor q, Tensor k, Tensor v, Tensor row_bias, Tensor column_bias, Tensor cu_seqlens, float? scale=None) -> (Tensor out, Tensor lse)
vitops::grid_bias_attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, Tensor row_bias, Tensor column_bias, Tensor cu_seqlens, float? scale=None) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_row_bias, Tensor grad_column_bias)
vitops::grid_checked(Tensor grid_thw, SymInt num_patches, int merge_size) -> Tensor
vitops::grid_cu_seqlens(Tensor grid_thw, SymInt num_patches, int merge_size, bool per_frame=True) -> Tensor
vitops::grid_interpolation(Tensor grid_thw, SymInt num_patches, int merge_size, int table_size, str mode, bool align_corners) -> (Tensor indices, Tensor weights)
vitops::grid_positions(Tensor grid_thw, SymInt num_patches, int merge_size) -> Tensor
vitops::grid_windows(Tensor grid_thw, SymInt num_patches, int merge_size, int window_size) -> (Tensor order, Tensor cu_seqlens)
vitops::int8_linear(Tensor codes, Tensor scales, Tensor zero_points, Tensor weight, Tensor weight_scales, Tensor? bias, ScalarType dtype, str? activation=None, Tensor? residual=None) -> Tensor
vitops::int8_round(Tensor x, Tensor? norm_weight=None, Tensor? norm_bias=None, float? eps=None) -> (Tensor codes, Tensor scales, Tensor zero_points)
vitops::linear(Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? residual=None) -> Tensor
vitops::linear_backward(Tensor grad, Tensor? x, Tensor? weight, bool bias_grad=False) -> (Tensor grad_x, Tensor grad_weight, Tensor grad_bias)
vitops::masked_attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, bool is_causal=False, float? scale=None, float? softcap=None) -> Tensor
vitops::masked_attention_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor? mask=None, bool is_causal=False, float? scale=None, float? softcap=None) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v)
vitops::rotary(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor
vitops::rotary_attention(Tensor q, Tensor k, Tensor v, Tensor cos, Tensor sin, Tensor cu_seqlens, bool interleaved=False, SymInt? max_seqlen=None, float? scale=None, bool causal=False, int[2]? window=None, float? softcap=None, Tensor? alibi_slopes=None) -> (Tensor out, Tensor lse)
vitops::rotary_attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, Tensor cos, Tensor sin, Tensor cu_seqlens, bool interleaved=False, SymInt? max_seqlen=None, float? scale=None, bool causal=False, int[2]? window=None, bool table_grads=False, float? softcap=None, Tensor? alibi_slopes=None) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_cos, Tensor grad_sin)
vitops::rotary_backward(Tensor grad, Tensor? x, Tensor cos, Tensor sin, bool interleaved=False) -> (Tensor grad_x, Tensor grad_cos, Tensor grad_sin)
vitops::rotary_qk(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved=False) -> (Tensor, Tensor)
vitops::rotary_qk_backward(Tensor grad_q, Tensor grad_k, Tensor? q, Tensor? k, Tensor cos, Tensor sin, bool interleaved=False) -> (Tensor grad_q_input, Tensor grad_k_input, Tensor grad_cos, Tensor grad_sin)
vitops::segment_attention(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, Tensor? cu_seqlens_k=None, float? scale=None, bool causal=False, SymInt batch=1) -> Tensor
vitops::segment_attention_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, Tensor? cu_seqlens_k=None, float? scale=None, bool causal=False, SymInt batch=1) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v)
vitops::varlen_attention(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, Tensor? cu_seqlens_k=None, SymInt? max_seqlen=None, float? scale=None, bool causal=False, int[2]? window=None, float? softcap=None, Tensor? alibi_slopes=None) -> (Tensor out, Tensor lse)
vitops::varlen_attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, Tensor? cu_seqlens_k=None, SymInt? max_seqlen=None, float? scale=None, bool causal=False, int[2]? window=None, float? softcap=None, Tensor? alibi_slopes=None) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v)""",
    )
