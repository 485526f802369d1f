"""The real Python layers of the flash libraries, each put on top of a `StrictKernel`.

`make flash-layers` fetches the layers. Each function here takes a kernel and returns {module name: module}.
"""

import ast
import importlib.util
import inspect
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

from vitops.kernels import devices

LAYERS = Path(__file__).parents[2] / "build" / "flash-layers"


def _source(path):
    if not (LAYERS / "installed").exists():
        pytest.skip("needs `make flash-layers`")
    return LAYERS / path


@cache
def layer(path):
    spec = importlib.util.spec_from_file_location(Path(path).parent.name + "_layer", _source(path))
    module = importlib.util.module_from_spec(spec)
    extensions = ("flash_attn_2_cuda", "flash_attn_3", "flash_attn_3._C")
    with pytest.MonkeyPatch.context() as patch:
        for name in extensions:
            patch.setitem(sys.modules, name, mock.Mock())
        spec.loader.exec_module(module)
    for op in vars(module).values():
        if isinstance(op, torch.library.CustomOpDef):
            op.register_kernel("cpu")(op._init_fn)
    return module


def version_2(kernel):
    def changes(q, softcap, alibi):
        return 0 if devices.is_rocm(q.device) else softcap, alibi  # The kernels for ROCm never read the cap.

    # The parameters are those of the C++ extension.
    def varlen_fwd(q, k, v, out, cu_q, cu_k, seqused, leftpad, table, alibi, max_q, max_k, dropout, scale, zero,
                   causal, left, right, softcap, return_softmax, generator):  # fmt: skip
        assert (out, seqused, leftpad, table, dropout, return_softmax) == (*[None] * 4, 0, False)
        options = scale, causal, left, right, *changes(q, softcap, alibi)
        results = kernel.forward(q, k, v, cu_q, cu_k, max_q, max_k, *options)
        return *results, torch.empty(0), torch.empty(2)

    def varlen_bwd(grad, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, alibi, max_q, max_k, dropout, scale, zero,
                   causal, left, right, softcap, deterministic, generator, rng_state):  # fmt: skip
        assert dropout == 0
        kernel.deterministic = deterministic
        options = scale, causal, left, right, *changes(q, softcap, alibi)
        grads = kernel.backward(grad, q, k, v, out, lse, (dq, dk, dv), cu_q, cu_k, max_q, max_k, *options)
        return *grads, torch.empty(0)

    module = layer("2/flash_attn/flash_attn_interface.py")
    module.flash_attn_gpu = SimpleNamespace(varlen_fwd=varlen_fwd, varlen_bwd=varlen_bwd)
    return {"flash_attn.flash_attn_interface": module}


def version_3(kernel):
    def fwd(q, k, v, k_new, v_new, qv, out, cu_q, cu_k, cu_new, used_q, used_k, max_q, max_k, *rest):
        *unused, scale, causal, left, right, chunk, softcap, _, metadata, splits, _, _ = rest
        assert all(x is None for x in (k_new, v_new, qv, out, cu_new, used_q, used_k, metadata, *unused))
        assert (chunk, splits) == (0, 1)
        return *kernel.forward(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, left, right, softcap), None, None

    def bwd(grad, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, used_q, used_k, *rest):
        *options, _, _ = rest
        assert (used_q, used_k) == (None, None)
        return *kernel.backward(grad, q, k, v, out, lse, (dq, dk, dv), cu_q, cu_k, *options), None

    module = layer("2/hopper/flash_attn_interface.py")
    module.flash_attn_3_cuda = SimpleNamespace(fwd=fwd, bwd=bwd)
    return {"flash_attn_interface": module}


@cache
def signatures(path, *names):
    """Read from the source: to import version 4 takes a 300 MB compiler. `make test-flash-4` does that."""
    found = {}
    for node in ast.parse(_source(path).read_text()).body:
        if isinstance(node, ast.FunctionDef) and node.name in names:
            scope = {}
            exec(f"from __future__ import annotations\ndef function({ast.unparse(node.args)}): ...", scope)
            found[node.name] = inspect.signature(scope["function"])
    return found


@cache
def _version_4_utilities():
    return re.findall(r"^def (\w+)", _source("4/flash_attn/cute/utils.py").read_text(), re.MULTILINE)


def version_4(kernel):
    def options(given):
        sides = given.window_size_left, given.window_size_right
        assert all(side is None or side >= 0 for side in sides), "an open side is None"
        bounds = given.cu_seqlens_q, given.cu_seqlens_k, given.max_seqlen_q, given.max_seqlen_k
        return *bounds, given.softmax_scale, given.causal, *(-1 if side is None else side for side in sides)

    def forward(given):
        assert (given.qv, given.out, given.lse) == (None, None, None)
        out, lse = kernel.forward(given.q, given.k, given.v, *options(given), given.softcap or 0)
        return out, lse if given.return_lse else None, None, None, None

    def backward(given):
        assert not given.softcap, "some releases give wrong gradients under a cap"
        tensors = given.dout, given.q, given.k, given.v, given.out, given.lse
        return kernel.backward(*tensors, (given.dq, given.dk, given.dv), *options(given))

    def with_signature(body, signature):
        def function(*args, **kwargs):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return body(SimpleNamespace(**bound.arguments))

        function.__signature__ = signature
        return function

    module = ModuleType("flash_attn.cute.interface")
    module.utils = SimpleNamespace(**dict.fromkeys(_version_4_utilities()))
    for name, body in (("_flash_attn_fwd", forward), ("_flash_attn_bwd", backward)):
        setattr(module, name, with_signature(body, signatures("4/flash_attn/cute/interface.py", name)[name]))
    return {module.__name__: module}


def register_in_aten(kernel, library):
    """Serve PyTorch's own flash ops on the CPU, so that a call passes through their real schemas."""

    def options(q, causal, scale=None, window_size_left=None, window_size_right=None):
        sides = (-1 if side is None else side for side in (window_size_left, window_size_right))
        return scale or q.shape[2] ** -0.5, causal, *sides

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug_mask, **rest):
        assert (dropout, debug_mask) == (0, False)
        results = kernel.forward(q, k, v, cu_q, cu_k, max_q, max_k, *options(q, causal, **rest))
        return *results, torch.empty(2, dtype=torch.uint64), torch.empty(()), torch.empty(0)

    def backward(grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, rng_state, unused, **rest):
        assert (dropout, rng_state.dtype, rng_state.shape) == (0, torch.uint64, (2,))
        grads = [torch.empty_like(x) for x in (q, k, v)]
        return kernel.backward(grad, q, k, v, out, lse, grads, cu_q, cu_k, max_q, max_k, *options(q, causal, **rest))

    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
