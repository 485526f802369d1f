"""Arguments and outputs of the attention ops."""

from collections.abc import Sequence

from torch import Tensor

from vitops._internals.torch import assert_on_device
from vitops.meta.checks import check_alike, check_device, check_float, check_index, check_shape, compute_dtype
from vitops.meta.scores import check_slopes, check_softcap

MAX_SCALE = 1e30  # kernels hold it in float32, and multiply it by a little more


def check_attention(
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
) -> None:
    """All that can be checked of `varlen_attention`'s arguments without reading a tensor's values."""
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    for name, shape in (("q", q_shape), ("k", k_shape), ("v", v_shape)):
        if len(shape) != 3 or shape[1] == 0 or shape[2] == 0:
            raise ValueError(f"{name} must be [tokens, heads > 0, head size > 0], got shape {list(shape)}")
    check_float("q", q)
    check_alike("k", k, "q", q)
    check_alike("v", v, "q", q)
    if k_shape[2] != q_shape[2]:
        raise ValueError(f"k must have q's head size, {q_shape[2]}, got {k_shape[2]}")
    if v_shape[0] != k_shape[0] or v_shape[1] != k_shape[1]:
        raise ValueError(f"v must have k's tokens and heads, {list(k_shape[:2])}, got {list(v_shape[:2])}")
    if q_shape[1] % k_shape[1] != 0:
        raise ValueError(f"k's head count must divide q's, {q_shape[1]}, got {k_shape[1]}")

    _check_offsets_tensor("cu_seqlens", cu_seqlens, q)
    if cu_seqlens_k is not None:
        _check_offsets_tensor("cu_seqlens_k", cu_seqlens_k, q)
        check_shape("cu_seqlens_k", cu_seqlens_k, cu_seqlens.shape)
    elif k_shape[0] != q_shape[0]:
        raise ValueError(f"without cu_seqlens_k, k must have q's {q_shape[0]} tokens, got {k_shape[0]}")

    check_scale(scale)
    check_window(window)
    check_softcap(softcap)
    check_slopes(q, cu_seqlens, alibi_slopes)


def check_window(window: Sequence[int] | None) -> None:
    if window is not None and (len(window) != 2 or window[0] < -1 or window[1] < -1):
        raise ValueError(f"window must be (left, right), each at least 0 or -1 for open, got {tuple(window)}")


def check_scale(scale: float | None) -> None:
    if scale is not None and not -MAX_SCALE <= scale <= MAX_SCALE:
        raise ValueError(f"scale must be finite and at most {MAX_SCALE} in size, got {scale}")


def check_scale_is_a_number(scale: object, softcap: object = None) -> None:
    """For the wrappers. The dispatcher would turn a tensor into a number, and so drop its gradient."""
    if isinstance(scale, Tensor):
        raise TypeError("scale must be a number, got a tensor: pass float(scale), or multiply q by it and pass 1")
    if isinstance(softcap, Tensor):
        raise TypeError("softcap must be a number, got a tensor: pass float(softcap)")


def _check_offsets_tensor(name: str, offsets: Tensor, q: Tensor) -> None:
    check_index(name, offsets)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{name} must be [segments + 1], got shape {list(offsets.shape)}")
    check_index_device(name, offsets, q)


def check_index_device(name: str, offsets: Tensor, q: Tensor) -> None:
    if not offsets.is_cpu and offsets.device != q.device:
        raise ValueError(f"{name} must be on the CPU or on q's device, {q.device}, got {offsets.device}")


def read_offsets(name: str, offsets: Tensor, tokens: int) -> list[int]:
    """The values of real offsets into `tokens` rows, checked. Waits for the device if they are on one."""
    values: list[int] = offsets.tolist()
    if values[0] != 0:
        raise ValueError(f"{name} must start at 0, got {values[0]}: pass cumulative offsets, not lengths")
    if values != sorted(values):
        at = next(i for i in range(1, len(values)) if values[i] < values[i - 1])
        raise ValueError(f"{name} must never fall, got {values[at]} after {values[at - 1]} at index {at}")
    if values[-1] > tokens:
        raise ValueError(f"{name} must end at or before the {tokens} tokens given, got {values[-1]}")
    return values


def assert_offsets(name: str, offsets: Tensor, tokens: int) -> None:
    """For a graph or a device. Bad ones fail there, as a bad index does, and nothing waits for it."""
    is_valid = (offsets[1:] >= offsets[:-1]).all() & (offsets[0] == 0) & (offsets[-1] <= tokens)
    assert_on_device(is_valid, f"vitops: {name} must start at 0, never fall, and end at or before the tokens given")


def check_attention_gradients(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, q: Tensor, v: Tensor
) -> None:
    tokens, heads, _ = q.shape
    for name, tensor in (("grad_out", grad_out), ("out", out)):
        check_alike(name, tensor, "q", q)
        check_shape(name, tensor, (tokens, heads, v.shape[2]))
    if lse.dtype != compute_dtype(q.dtype):
        raise TypeError(f"lse must be {compute_dtype(q.dtype)}, got {lse.dtype}")
    check_device("lse", lse, "q", q)
    check_shape("lse", lse, (heads, tokens))
    if grad_lse is not None:
        check_alike("grad_lse", grad_lse, "lse", lse)
        check_shape("grad_lse", grad_lse, lse.shape)


def attention_outputs(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Uninitialised `out` and `lse`."""
    tokens, heads, _ = q.shape
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=compute_dtype(q.dtype))


def attention_gradients(*inputs: Tensor) -> tuple[Tensor, ...]:
    """Uninitialised `grad_q`, `grad_k` and `grad_v`, and then those of any tables of bias."""
    return tuple([x.new_empty(x.shape) for x in inputs])
