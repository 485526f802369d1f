"""The structs of csrc/abi.h, under the same names. One `pack` is quicker than filling a `ctypes.Structure`."""

from struct import Struct

_INT, _POINTER, _DOUBLE = "q", "P", "d"


def _ints(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, _INT)


def _fields(*groups: dict[str, str]) -> str:
    """A code for each field, in order."""
    return "".join(code for group in groups for code in group.values())


_LAUNCH = _fields(_ints("isa", "dtype", "threads"), {"parallel": _POINTER})
_TENSOR = _fields({"data": _POINTER}, _ints("token_stride", "head_stride", "channel_stride"))
_BATCHED = _fields({"data": _POINTER}, _ints("batch_stride", "token_stride", "head_stride"))
_OFFSETS = _fields({"data": _POINTER}, _ints("stride", "item_bytes"))
_MATRIX = _fields({"data": _POINTER}, _ints("stride", "is_transposed"))
ROW_VALUES = _fields({"data": _POINTER}, _ints("head_stride", "token_stride"))
TABLES = _fields({"cos": _POINTER, "sin": _POINTER}, _ints("cos_stride", "sin_stride", "pairs", "interleaved"))
CHANGES = _fields(
    {"softcap": _DOUBLE, "slopes": _POINTER},
    _ints("segment_stride", "head_stride", "rows", "columns"),
    dict.fromkeys(("row_bias", "column_bias"), _TENSOR),
)
_ATTENTION = {
    "launch": _LAUNCH,
    **_ints("tokens", "heads", "head_size", "keys", "key_heads", "value_size", "segments", "left", "right"),
    "scale": _DOUBLE,
    **dict.fromkeys(("q", "k", "v"), _TENSOR),
    **dict.fromkeys(("q_offsets", "k_offsets"), _OFFSETS),
    "changes": CHANGES,
}

LAUNCH = Struct(_LAUNCH)
FORWARD = Struct(_fields(_ATTENTION, {"tables": TABLES, "out": _POINTER, "lse": _POINTER}))
BACKWARD = Struct(
    _fields(
        _ATTENTION,
        {"out": _TENSOR, "grad_out": _TENSOR, "lse": ROW_VALUES, "grad_lse": ROW_VALUES},
        dict.fromkeys(("grad_q", "grad_k", "grad_v", "grad_row_bias", "grad_column_bias"), _POINTER),
    )
)
ROTARY = Struct(
    _fields(
        {"launch": _LAUNCH},
        _ints("batch", "tokens", "heads", "head_size", "inverse"),
        _ints("x_batch_stride", "cos_batch_stride", "sin_batch_stride"),
        {"x": _TENSOR, "tables": TABLES, "out": _POINTER},
    )
)
ROUNDING = Struct(
    _fields(
        {"launch": _LAUNCH},
        _ints("tokens", "channels", "width", "stride"),
        {"epsilon": _DOUBLE},
        dict.fromkeys(("x", "norm_weight", "norm_bias", "codes", "zero_points", "scales"), _POINTER),
    )
)
LINEAR = Struct(
    _fields(
        {"launch": _LAUNCH},
        _ints("tokens", "inputs", "outputs", "channels", "uses_vnni", "activation"),
        dict.fromkeys(("x", "weight"), _MATRIX),
        dict.fromkeys(("bias", "residual", "zero_points", "scales", "weight_scales", "out"), _POINTER),
    )
)
CACHED = Struct(
    _fields(
        {"launch": _LAUNCH},
        _ints("batch", "queries", "heads", "head_size", "keys", "key_heads", "value_size", "left", "right"),
        {"scale": _DOUBLE, "softcap": _DOUBLE},
        dict.fromkeys(("q", "k", "v"), _BATCHED),
        dict.fromkeys(("lengths", "starts"), _OFFSETS),
        {"mask": _BATCHED, "mask_bytes": _INT, "out": _POINTER},
    )
)
# In the order of `vitops_struct_bytes`, against which their sizes are checked when the library loads.
ALL = LAUNCH, FORWARD, BACKWARD, ROTARY, ROUNDING, LINEAR, CACHED
