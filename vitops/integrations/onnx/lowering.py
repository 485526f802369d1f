"""Rewrite a program's ops in plain PyTorch, but for attention's loop and the checks, which `translations` has."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from vitops._internals import torch as internals
from vitops.integrations.onnx import buckets
from vitops.integrations.onnx.programs import detached, nodes_of
from vitops.kernels import grid as grids
from vitops.kernels.linear import linear
from vitops.meta.attention import attention_outputs
from vitops.meta.grid import checked_output

# They stand only in a program that is on its way to ONNX, and never run.
_library = torch.library.Library("_vitops", "FRAGMENT")
_library.define("require(Tensor x, Tensor condition, str message) -> Tensor")
_library.define(
    "attend(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor key_offsets, int left, int right, "
    "float[] cap, Tensor? slopes, Tensor? row_bias, Tensor? column_bias) -> (Tensor, Tensor)"
)
_library.define("constant(float[] values) -> Tensor")
_library.define("as_long_as(Tensor x, Tensor places) -> Tensor")
_library.define("buckets(Tensor index, Tensor size, Tensor starts) -> Tensor")
torch.library.register_fake("_vitops::as_long_as", lambda x, places: x.new_empty(places.shape), lib=_library)
torch.library.register_fake("_vitops::buckets", lambda index, size, _: index + size, lib=_library)
torch.library.register_fake("_vitops::constant", lambda values: torch.empty(len(values), device="cpu"), lib=_library)
torch.library.register_fake("_vitops::require", lambda x, *_: torch.empty_like(x), lib=_library)
torch.library.register_fake("_vitops::attend", lambda q, k, v, *_: attention_outputs(q, v), lib=_library)

_ops, _private = torch.ops.vitops, torch.ops._vitops
_BAGS = torch.ops.aten.embedding_bag.padding_idx


def lowered(program: ExportedProgram) -> ExportedProgram:
    """A new program. The one that is given is on the CPU, and stays as it is."""
    bags = {_BAGS: partial(_embedding_bag, _bag_size(program))}
    program = detached(program.run_decompositions(_DECOMPOSITIONS | bags))
    for node in program.graph.nodes:
        if getattr(node.target, "namespace", None) == "vitops":
            raise ValueError(f"the program calls {node.target}, which has no form in ONNX")
    buckets.tabulate(program)
    _freeze_ranges(program)
    _restate_lengths(program)
    _tie_checks_to_outputs(program)
    return program


def _freeze_ranges(program: ExportedProgram) -> None:
    """ONNX rounds a range of floats differently, which moves a value that lies on one of its steps."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.arange.start_step):
        if node.meta["val"].dtype == torch.float32 and not node.all_input_nodes:
            values = torch.arange(*node.args, dtype=torch.float32, device="cpu").tolist()
            node.target, node.args, node.kwargs = _private.constant.default, (values,), {}


def _restate_lengths(program: ExportedProgram) -> None:
    """The trace has learnt that a `repeat_interleave` is as long as a range. Shape inference must be shown that."""
    graph, ranges = program.graph, {}
    for node in list(graph.nodes):
        if node.target is torch.ops.aten.arange.default and node.meta["val"].dtype == torch.int64:
            ranges[str(node.meta["val"].shape)] = node
        elif node.target is torch.ops.aten.repeat_interleave.self_Tensor and str(node.meta["val"].shape) in ranges:
            with graph.inserting_after(node):
                restated = graph.call_function(_private.as_long_as.default, (node, ranges[str(node.meta["val"].shape)]))
            restated.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(restated, partial(operator.is_not, restated))


def _tie_checks_to_outputs(program: ExportedProgram) -> None:
    """ONNX has no assertion, and its exporter drops them."""
    graph, output = program.graph, program.graph.output_node()
    checks = graph.find_nodes(op="call_function", target=internals.assertion_op.get())
    for result in output.all_input_nodes if checks else ():
        if isinstance(result.meta.get("val"), Tensor):
            guarded = result
            for check in checks:
                with graph.inserting_before(output):
                    guarded = graph.call_function(_private.require.default, (guarded, *check.args))
                guarded.meta["val"] = result.meta["val"]
            output.replace_input_with(result, guarded)
            for spec in program.graph_signature.output_specs:
                spec.arg.name = guarded.name if spec.arg.name == result.name else spec.arg.name
    program.graph_module.recompile()


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    width, wide = 2 * cos.shape[-1], x.to(torch.promote_types(x.dtype, torch.float32))
    cos, sin = cos.to(wide.dtype).unsqueeze(-2), sin.to(wide.dtype).unsqueeze(-2)
    first, second = (
        (wide[..., :width:2], wide[..., 1:width:2])
        if interleaved
        else (wide[..., : width // 2], wide[..., width // 2 : width])
    )
    pair = [first * cos - second * sin, second * cos + first * sin]
    parts = [torch.stack(pair, dim=-1).flatten(-2)] if interleaved else pair
    return torch.cat(parts if width == x.shape[-1] else [*parts, wide[..., width:]], dim=-1).to(x.dtype)


def _rotary_qk(q: Tensor, k: Tensor, *tables: Any) -> tuple[Tensor, Tensor]:
    return _rotary(q, *tables), _rotary(k, *tables)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    tables: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """In float32 at least, as our kernels sum."""
    wide, (left, right) = torch.promote_types(q.dtype, torch.float32), window or (-1, -1)
    offsets = _checked_offsets(cu_seqlens.to(q.device), q)
    key_offsets = offsets if cu_seqlens_k is None else _checked_offsets(cu_seqlens_k.to(q.device), k)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    # A cap takes a factor before its tanh and one after, so q need not be rounded by the scale.
    scaled, cap = (q.to(wide), [scale / softcap, softcap]) if softcap else (q.to(wide) * scale, [])
    slopes = None if alibi_slopes is None else alibi_slopes.to(q.device).expand(offsets.shape[0] - 1, q.shape[1])
    biases = (None if x is None else x.to(wide) for x in (slopes, *(tables or (None, None))))
    band = left, 0 if causal else right
    out, lse = _private.attend(scaled, k.to(wide), v.to(wide), offsets, key_offsets, *band, cap, *biases)
    return out.to(q.dtype), lse


def _grid_bias_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    row_bias: Tensor,
    column_bias: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    offsets = cu_seqlens.to(q.device).long()
    fits = (offsets[1:] - offsets[:-1] > row_bias.shape[2] * column_bias.shape[2]).long().sum() == 0
    offsets = _private.require(offsets, fits, "a segment may have at most as many tokens as the bias's grid has places")
    return _attention(q, k, v, offsets, scale=scale, tables=(row_bias, column_bias))


def _checked_offsets(offsets: Tensor, x: Tensor) -> Any:
    offsets = offsets.long()
    is_good = (offsets[0] == 0) & (offsets[-1] <= x.shape[0]) & ((offsets[1:] < offsets[:-1]).long().sum() == 0)
    return _private.require(offsets, is_good, "cu_seqlens must rise from 0 to at most the count of tokens")


def _rotary_attention(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor, interleaved: bool = False, *rest: Any
) -> tuple[Tensor, Tensor]:
    return _attention(*_rotary_qk(q, k, cos, sin, interleaved), v, cu_seqlens, None, *rest)


def _checked(grid: Tensor, count: int, merge_size: int) -> Any:
    """Some runtimes hold integers in 32 bits, so a product that wraps around is caught in floats."""
    checked_output(grid, count, merge_size)
    grid = grid.long()
    is_misshapen = (grid < 1).long().sum() + (grid[:, 1:] % merge_size).abs().sum() > 0
    adds_up = (grids.volumes(grid).sum() == count) & (grids.volumes(grid.float()).sum() < 2**31)
    message = "the grid must be positive, divisible by the merge size, and add up to the patches given"
    return _private.require(grid, adds_up & ~is_misshapen, message)


def _on_a_checked_grid(kernel: Any) -> Any:
    return lambda grid, count, merge_size, *rest: kernel(_checked(grid, count, merge_size), count, merge_size, *rest)


def _bag_size(program: ExportedProgram) -> int | None:
    """The step by which the starts of all its bags rise, as they do where `F.embedding_bag` is given a matrix."""
    starts: list[Any] = [node.args[2] for node in nodes_of(program) if node.target is _BAGS]
    steps = {x.args[2] if x.target is torch.ops.aten.arange.start_step and len(x.args) == 3 else None for x in starts}
    return step if len(steps) == 1 and isinstance(step := steps.pop(), int) else None


def _embedding_bag(
    size: int | None,
    table: Tensor,
    indices: Tensor,
    starts: Tensor,
    scales_gradient: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    weights: Tensor | None = None,
    has_end: bool = False,
    padding: int | None = None,
) -> Any:
    """Weighted sums of a position table's rows. OpenVINO refuses the exporter's own form, a loop over the bags."""
    if mode or has_end or weights is None or padding is not None:
        return NotImplemented
    terms = (table[indices] * weights[:, None]).to(torch.promote_types(table.dtype, torch.float32))
    if size and statically_known_true(indices.shape[0] == size * starts.shape[0]):
        sums = terms.unflatten(0, (-1, size)).sum(1)
    else:
        marks = starts.new_zeros(indices.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts))
        sums = terms.new_zeros(starts.shape[0], table.shape[1]).index_add(0, marks.cumsum(0)[:-1] - 1, terms)
    return sums.to(table.dtype), starts, starts, starts


def _product(x: Tensor, dim: int, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    """A product along a row of a grid. ONNX Runtime 1.32's `quant_pre_process` loses the rank of a `ReduceProd`."""
    if x.dtype != torch.int64 or dtype is not None or not x.dim():
        return NotImplemented
    if not isinstance(count := x.shape[dim], int) or not 2 <= count <= 3:
        return NotImplemented
    product = reduce(torch.mul, x.unbind(dim))
    return product.unsqueeze(dim) if keepdim else product


def _masked_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = values`. In the form that torch 2.11 exports, `quant_pre_process` loses the count of the values."""
    mask, *others = indices
    if others or accumulate or mask is None or mask.dtype != torch.bool or mask.dim() != x.dim():
        return NotImplemented
    if values.dim() != 1 or isinstance(values.shape[0], int):  # A single value would be broadcast.
        return NotImplemented
    places = mask.flatten().long().cumsum(0).view(mask.shape)
    return torch.where(mask, torch.cat([values.new_zeros(1), values])[places], x)


_DECOMPOSITIONS: Any = {
    torch.ops.aten.index_put.default: _masked_put,
    torch.ops.aten.prod.dim_int: _product,
    _ops.linear.default: linear,
    _ops.rotary.default: _rotary,
    _ops.rotary_qk.default: _rotary_qk,
    _ops.varlen_attention.default: _attention,
    _ops.rotary_attention.default: _rotary_attention,
    _ops.grid_bias_attention.default: _grid_bias_attention,
    _ops.grid_checked.default: _checked,
    _ops.grid_positions.default: _on_a_checked_grid(grids.positions),
    _ops.grid_cu_seqlens.default: _on_a_checked_grid(grids.offsets),
    _ops.grid_windows.default: _on_a_checked_grid(grids.windows),
    _ops.grid_interpolation.default: _on_a_checked_grid(grids.interpolation),
}
