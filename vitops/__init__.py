"""torch.library operators for the attention and rotary embeddings of packed vision towers.

The names below are the public interface. Every other module is private.
"""

from vitops import compat, testing
from vitops.integrations.api import (
    compile,
    dequantize,
    describe,
    export,
    patch,
    quantize,
    register_attention,
    split,
    unpatch,
)
from vitops.integrations.attention import ops as _attention_ops  # noqa: F401
from vitops.integrations.int8 import registering as _int8_checkpoints  # noqa: F401
from vitops.integrations.loading.api import disable, enable
from vitops.integrations.onnx.api import export_onnx
from vitops.kernels.adapt.external import register_backend
from vitops.kernels.choice.explain import explain
from vitops.kernels.choice.registry import use_backend
from vitops.ops.attention import varlen_attention
from vitops.ops.cached_attention import cached_attention
from vitops.ops.grid_bias_attention import grid_bias_attention
from vitops.ops.linear import linear
from vitops.ops.rotary import rotary, rotary_qk
from vitops.ops.rotary_attention import rotary_attention
from vitops.ops.tables import axial_tables, mrope_tables

__version__ = "0.2.0"

__all__ = [
    "axial_tables",
    "cached_attention",
    "compat",
    "compile",
    "dequantize",
    "describe",
    "disable",
    "enable",
    "explain",
    "export",
    "export_onnx",
    "grid_bias_attention",
    "linear",
    "mrope_tables",
    "patch",
    "quantize",
    "register_attention",
    "register_backend",
    "rotary",
    "rotary_attention",
    "rotary_qk",
    "split",
    "testing",
    "unpatch",
    "use_backend",
    "varlen_attention",
]
