"""The conformance cases. One table feeds the numeric tests of every backend, opcheck and the compile tests."""

import torch

from vitops.testing._attention_case import AttentionCase as Attention
from vitops.testing._case import Case
from vitops.testing._history_cases import ReplayCase as Replay
from vitops.testing._history_cases import RetentionCase as Retention
from vitops.testing._rotary_case import RotaryCase as Rotary

_RAGGED = (37, 5, 70, 1, 19)
# Shorter, longer and equal keys; no keys; no queries.
_QUERIES, _KEYS = (9, 70, 33, 6, 0, 1), (75, 20, 33, 0, 4, 40)

CASES: tuple[Case, ...] = (
    # Segments
    Attention("ragged", _RAGGED),
    Attention("one token", (1,), head_size=80),
    Attention("no tokens", ()),
    Attention("no segments", (), tail=5),
    Attention("only empty segments", (0, 0), tail=3),
    Attention("empty segments", (0, 4, 0, 0, 5, *[0] * 40)),
    Attention("tail", (5, 6), tail=5),
    Attention("long tail", (20,), tail=150),
    Attention("windows", (64, 64, 16, 32, 64, 8, 4), head_size=80, layout="packed"),
    Attention("several blocks", (300, 129), heads=1, head_size=72),
    Attention("NaN in a neighbour", (21, 9, 30, 7), nan_segment=1),
    Attention("NaN in a neighbour, causal", (21, 9, 30, 7), nan_segment=2, causal=True),
    Attention("NaN in q alone", (21, 8, 30), nan_segment=1, nan_only_in="q"),
    Attention("NaN in k alone", (21, 70), nan_segment=1, nan_only_in="k"),
    Attention("long segment", (1500, 700), head_size=80, large=True),
    Attention("long segment, window", (1500, 700), head_size=72, window=(200, 90), large=True),
    Attention("rising scores, long", (70,), (2100,), heads=1, values="rising", window=(1050, -1), large=True),
    Attention("70,000 segments", (2,) * 70_000, heads=1, head_size=8, large=True),
    # Offsets and the hint
    Attention("int64 offsets", _RAGGED, offsets="int64"),
    Attention("strided offsets", _QUERIES, _KEYS, offsets="strided"),
    Attention("offsets on the host", _RAGGED, offsets="host", tail=2),
    Attention("exact max_seqlen", _RAGGED, max_seqlen=70),
    Attention("max_seqlen of 0", _RAGGED, max_seqlen=0),
    Attention("max_seqlen too small", (150, 3), max_seqlen=4, offsets="host"),
    Attention("max_seqlen of 1, grouped", (1, 0, 1, 1), heads=4, k_heads=1, max_seqlen=1, tail=1),
    # Heads
    Attention("grouped heads", _RAGGED, heads=6, k_heads=2, layout="packed"),
    Attention("one key head", (40, 30), heads=3, k_heads=1, causal=True),
    *(Attention(f"head size {size}", (70, 30), head_size=size) for size in (1, 7, 64, 72, 96, 128, 200, 256, 264)),
    Attention("narrower values", (70, 30), head_size=72, v_size=24),
    Attention("wider values", (70, 30), head_size=24, v_size=75),
    # Keys of their own, and masks
    Attention("separate keys", _QUERIES, _KEYS, tail=3),
    Attention("lone queries, grouped", (1, 3, 1, 1), (70, 9, 1, 130), heads=6, k_heads=2, window=(100, 0), tail=1),
    Attention("no keys", (4, 3), (0, 0)),
    Attention("no queries", (0, 0), (4, 3)),
    Attention("causal", (150, 1, 37), causal=True),
    Attention("causal, separate keys", _QUERIES, _KEYS, causal=True, heads=4, k_heads=2),
    Attention("window", (200, 1, 37), window=(20, 7)),
    Attention("window of one", _RAGGED, window=(0, 0)),
    Attention("window open on the left", _RAGGED, window=(-1, 3)),
    Attention("window open on the right", _RAGGED, window=(3, -1)),
    Attention("window past every key", _RAGGED, window=(2**62, 2**31)),
    Attention("window and causal", _RAGGED, window=(10, 10), causal=True),
    Attention("window, separate keys", _QUERIES, _KEYS, window=(12, 5)),
    # Layouts
    Attention("last stride of 2", _RAGGED, layout="every other", grad_layout="every other"),
    Attention("odd storage offset", _RAGGED, layout="odd offset", grad_layout="odd offset"),
    Attention("heads first", _RAGGED, layout="heads first", grad_layout="heads first"),
    Attention("channels first", _RAGGED, layout="channels first", grad_layout="channels first"),
    Attention("expanded", _RAGGED, layout="expanded", grad_layout="expanded"),
    Attention("overlapping heads", _RAGGED, layout="overlapping"),
    # Values
    Attention("scale", _RAGGED, scale=0.7),
    Attention("negative scale", _RAGGED, scale=-0.4, causal=True),
    Attention("zero scale", _RAGGED, scale=0.0, window=(5, 5)),
    Attention("a scale that float32 cannot hold", (9, 70), heads=1, scale=1e-60, causal=True),
    Attention("outliers", (260, 64), head_size=80, values="outliers"),
    Attention("scores past float16", (70, 3), head_size=80, values="forty"),
    Attention("rising scores", (300,), values="rising"),
    Attention("gradient of lse", _QUERIES, _KEYS, causal=True, tail=2, lse_grad=True),
    # What came before, and global settings
    Replay("new offsets in the same tensor", (9, 0, 70, 4), earlier_lengths=(40, 20, 20, 6), tail=3),
    Replay("new offsets in the same tensor, host", (9, 74), earlier_lengths=(50, 33), offsets="host", causal=True),
    Retention("1,000 layouts", (60, 60), heads=1, large=True),
    Attention("inference mode", (70, 9), inference_mode=True, window=(9, 2), tail=2),
    Attention("float16 as the default dtype", (70, 9), default_dtype=torch.float16, causal=True, tail=2),
    Attention("float64 as the default dtype", (70, 9), default_dtype=torch.float64, pairs=8, lse_grad=True),
    # Fused rotary
    Attention("fused", (64, 64, 16, 32, 90, 4), head_size=80, pairs=40, layout="packed"),
    Attention("fused, head size 72", (70, 30), head_size=72, pairs=36, layout="packed"),
    Attention("fused, interleaved", _RAGGED, head_size=64, pairs=32, interleaved=True, causal=True),
    Attention("fused, partial", _RAGGED, head_size=23, v_size=8, pairs=5, heads=4, k_heads=2, window=(9, 2)),
    Attention("fused, partial and interleaved", _RAGGED, head_size=40, pairs=7, interleaved=True),
    Attention("fused, lone queries, grouped", (1, 5, 1), heads=6, k_heads=2, pairs=8, layout="packed"),
    Attention("fused, no pairs", (9, 4), pairs=0),
    Attention("fused, tail", (5, 0, 6), pairs=8, tail=5, lse_grad=True),
    Attention("fused, NaN in a neighbour", (21, 9, 30), pairs=8, nan_segment=1),
    Attention("fused, strided", _RAGGED, pairs=8, layout="every other"),
    Attention("fused, odd storage offset", (70, 9), pairs=8, layout="odd offset", grad_layout="expanded"),
    Attention("fused, expanded", (70, 9), pairs=8, layout="expanded", grad_layout="every other"),
    Attention("fused, bfloat16 tables", _RAGGED, pairs=8, table_dtype=torch.bfloat16),
    Attention("fused, no tokens", (), pairs=8),
    # Rotary
    Rotary("rotary", head_size=80, pairs=40),
    Rotary("rotary, interleaved", head_size=72, pairs=36, interleaved=True),
    Rotary("rotary, partial", head_size=37, pairs=9, heads=5),
    Rotary("rotary, partial and interleaved", head_size=37, pairs=9, interleaved=True),
    Rotary("rotary, no pairs", pairs=0),
    Rotary("rotary, one token", pairs=8, tokens=1),
    Rotary("rotary, no tokens", pairs=8, tokens=0),
    Rotary("rotary, shared tables", pairs=8, batch=(3,)),
    Rotary("rotary, broadcast tables", pairs=8, batch=(2, 3), table_batch=(2, 1)),
    Rotary("rotary, strided", pairs=6, layout="every other", grad_layout="odd offset"),
    Rotary("rotary, channels first", pairs=8, layout="channels first", grad_layout="expanded"),
    Rotary("rotary, bfloat16 tables", pairs=8, table_dtype=torch.bfloat16),
    Rotary("rotary, float16 tables", pairs=8, table_dtype=torch.float16),
    Rotary("rotary, float64 tables", pairs=8, table_dtype=torch.float64),
    Rotary("rotary, expanded", pairs=8, layout="expanded"),
    Rotary("rotary, inference mode", pairs=8, inference_mode=True),
    Rotary("rotary, float16 as the default dtype", pairs=8, default_dtype=torch.float16),
    Rotary("q and k", head_size=80, pairs=40, heads=16, k_heads=16, layout="packed"),
    Rotary("q and k, grouped", pairs=5, heads=6, k_heads=2, interleaved=True, layout="odd offset"),
    Rotary("q and k, batched", pairs=8, k_heads=1, batch=(2,), table_batch=(2,), layout="heads first"),
    Rotary("q and k, no tokens", pairs=8, k_heads=1, tokens=0),
)
