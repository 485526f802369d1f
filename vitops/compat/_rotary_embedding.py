"""flash-attn 2's rotary module, and the functions with which it rotates packed tensors."""

import torch
from torch import Tensor, nn

from vitops.compat._in_place import overwritten
from vitops.compat._rotary import apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place. `qkv` is `[B, T, 3, H, D]`, or `[B, T, H + 2 Hk, D]` with H as `num_heads_q`."""
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        places: tuple[int | slice, ...] = 0, 1
    elif qkv.dim() == 4 and num_heads_q and (rest := qkv.shape[2] - num_heads_q) > 0 and rest % 2 == 0:
        places = slice(num_heads_q), slice(num_heads_q, num_heads_q + rest // 2)
    else:
        raise ValueError(
            "qkv must be [B, T, 3, H, D], or [B, T, num_heads_q + 2 Hk, D],"
            f" got shape {list(qkv.shape)} and num_heads_q={num_heads_q}"
        )
    tables = [(cos, sin), (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)]
    return _rotate_parts(qkv, places, tables, interleaved, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotate k in place. `kv` is `[B, T, 2, H, D]`."""
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv must be [B, T, 2, H, D], got shape {list(kv.shape)}")
    return _rotate_parts(kv, (0,), [(cos, sin)], interleaved, seqlen_offsets)


def _rotate_parts(
    x: Tensor,
    places: tuple[int | slice, ...],
    tables: list[tuple[Tensor, Tensor]],
    interleaved: bool,
    offsets: int | Tensor,
) -> Tensor:
    def rotate(target: Tensor) -> Tensor:
        for place, (cos, sin) in zip(places, tables, strict=True):
            apply_rotary_emb(target[:, :, place], cos, sin, interleaved, True, offsets)
        return target

    return overwritten(x, rotate)


class RotaryEmbedding(nn.Module):
    """Rotates the first `dim` channels of q and k by their positions. With `scale_base`, it also scales them as XPos.

    The attributes with an underscore have flash-attn's names, since model code overrides and reads them.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._channel_fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate in place, and return `qkv`. With `kv`, `qkv` is q alone, and both are returned.

        The tables grow to `max_seqlen`, or else to the last position unless `seqlen_offset` is a tensor.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        if cos is None or sin is None:
            raise ValueError("the first call with a tensor as seqlen_offset needs max_seqlen, to size the tables")
        cos_k, sin_k = self._cos_k_cached, self._sin_k_cached
        if self.scale is None or cos_k is None or sin_k is None:
            cos_k, sin_k = cos, sin
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        kv = apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
        return apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset), kv

    def _channel_fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._channel_fractions(device)).reciprocal()

    def _has_tables(self, seqlen: int, device: torch.device | None, dtype: torch.dtype | None) -> bool:
        cos = self._cos_cached
        if cos is None or seqlen > self._seq_len_cached or cos.device != device or cos.dtype != dtype:
            return False
        # Autograd cannot save a table that was made under `inference_mode`. Dynamo cannot ask whether one was.
        return torch.compiler.is_compiling() or not (torch.is_grad_enabled() and cos.is_inference())

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        if self._has_tables(seqlen, device, dtype):
            return
        # A model that is cast to half precision rounds the buffer, and a position would magnify that error.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(positions.device)
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None and self.scale_base is not None:
            # Only the difference of two positions counts, and to count from the middle keeps the gains near 1.
            gains = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / gains).to(dtype)
            tables = tables * gains
        self._cos_cached, self._sin_cached = tables.to(dtype)
        self._seq_len_cached = seqlen
