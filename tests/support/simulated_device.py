"""A real PrivateUse1 device named "npu". Importing this renames PrivateUse1 for the life of the process.

Its tensors are plain tensors on that device. Their memory is the host's, so every aten op runs on a CPU alias.
"""

from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend(rename="npu")
torch.npu.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
# Autograd has no worker thread for a device that is written in Python.
torch.autograd.set_multithreading_enabled(False)

DEVICE = torch.device("npu", 0)
log = []  # This gets "to host" for each copy off the device.

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
memory = {}  # A storage that is made from a pointer does not own it, so this does.
_fallbacks, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


def _point_at(tensor, storage, like):
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    set_.redispatch(_CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride())
    return tensor


def on_device(x, into=None):
    storage = x.untyped_storage()
    memory[storage.data_ptr()] = storage
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), DEVICE, storage.nbytes())
    return _point_at(torch._C._acc.create_empty_tensor((0,), x.dtype) if into is None else into, alias, x)


def on_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not isinstance(x, torch.Tensor) or x.is_cpu:
        return x
    pointer = x.untyped_storage().data_ptr()
    return _point_at(torch.empty(0, dtype=x.dtype), memory[pointer] if pointer else torch.UntypedStorage(), x)


@_disable_current_modes()
def _fallback(op, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if op is torch.ops.aten._copy_from.default:
        source, destination = args[:2]
        log.extend(["to host"] * destination.is_cpu)
        on_host(destination).copy_(on_host(source))
        return destination
    if op is torch.ops.aten._local_scalar_dense.default:
        log.append("to host")
    if "index" not in op.name() and any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"{op} got tensors on both the CPU and the NPU")
    host_args, host_kwargs = tree_map(on_host, (args, kwargs))
    aliases = [x for x in tree_leaves((host_args, host_kwargs)) if isinstance(x, torch.Tensor)]
    given = {id(alias): x for alias, x in zip(aliases, tensors, strict=True)}
    # A number that stood for a tensor comes back as a number, which some overloads refuse.
    host_args = [
        torch.tensor(x) if isinstance(x, int | float) and str(argument.type) == "Tensor" else x
        for x, argument in zip(host_args, op._schema.arguments, strict=False)
    ]
    results = op(*host_args, **host_kwargs)
    return tree_map_only(
        torch.Tensor, lambda x: on_device(x, given.get(id(x)) if op._schema.is_mutable else None), results
    )


_fallbacks.fallback(_fallback, "PrivateUse1")
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
# aten's own convolutions ask the device for ops that a CPU lacks. And under a dispatch mode, `torch.tensor` finds no
# fallback that is written in Python.
for _name in ("convolution", "convolution_backward", "empty", "empty_strided", "_copy_from", "_local_scalar_dense"):
    _op = getattr(getattr(torch.ops.aten, _name), "memory_format" if _name == "empty" else "default")
    _aten.impl(_op, partial(_fallback, _op), "PrivateUse1")
