"""A stand-in for torch_npu: a real PrivateUse1 device named "npu", and the two ops that the plugin calls.

Its tensors are plain tensors on that device. Their memory is the host's, so every aten op runs on a CPU alias.
Importing this renames PrivateUse1 for the life of the process.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from vitops.testing import _oracle as oracle

_setup_privateuseone_for_python_backend(rename="npu")
npu = torch.npu
npu.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]

DEVICE = torch.device("npu", 0)
HEAD_SIZE = 128
log = []  # the name of each kernel that ran, and "to host" for each copy off the device

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_memory = {}  # never freed: a storage made from a pointer does not own it
_library = torch.library.Library("npu", "DEF")
_fallbacks = torch.library.Library("_", "IMPL")


def _point_at(tensor, storage, like):
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    set_.redispatch(_CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride())
    return tensor


def _on_device(x, into=None):
    storage = x.untyped_storage()
    _memory[storage.data_ptr()] = storage
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), DEVICE, storage.nbytes())
    return _point_at(torch._C._acc.create_empty_tensor((0,), x.dtype) if into is None else into, alias, x)


def _on_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not isinstance(x, torch.Tensor) or x.is_cpu:
        return x
    pointer = x.untyped_storage().data_ptr()
    return _point_at(torch.empty(0, dtype=x.dtype), _memory[pointer] if pointer else torch.UntypedStorage(), x)


def _fallback(op, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if op is torch.ops.aten._copy_from.default:
        source, destination = args[:2]
        log.extend(["to host"] * destination.is_cpu)
        _on_host(destination).copy_(_on_host(source))
        return destination
    if op is torch.ops.aten._local_scalar_dense.default:
        log.append("to host")
    if "index" not in op.name() and any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"{op} got tensors on both the CPU and the NPU")
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    aliases = [x for x in tree_leaves((host_args, host_kwargs)) if isinstance(x, torch.Tensor)]
    given = {id(alias): x for alias, x in zip(aliases, tensors, strict=True)}
    results = op(*host_args, **host_kwargs)
    return tree_map_only(
        torch.Tensor, lambda x: _on_device(x, given.get(id(x)) if op._schema.is_mutable else None), results
    )


def _attention(query, key, value, head_num, input_layout, *positional, **keywords):
    names = [argument.name for argument in npu_fusion_attention.default._schema.arguments[5:]]
    options = dict(zip(names, positional, strict=False), **keywords)
    assert (input_layout, options["softmax_layout"], head_num) == ("TND", "TND", query.shape[1])
    assert all(x.is_contiguous() and x.shape[2] == HEAD_SIZE for x in (query, key, value))
    lengths = []
    for ends, x in ((options["actual_seq_qlen"], query), (options["actual_seq_kvlen"], key)):
        lengths.append(tuple(end - start for start, end in zip([0, *ends], ends, strict=False)))
        assert 1 <= len(ends) <= 1000
        assert ends[-1] == len(x)
        assert min(lengths[-1]) > 0
    log.append("attention")
    out, lse = oracle.attention(
        *(_on_host(x).double() for x in (query, key, value)), *lengths, options.get("scale", 1.0)
    )
    row_max = lse.T.floor()  # any split of lse will do
    statistics = [x[..., None].repeat(1, 1, 8).float() for x in (row_max, (lse.T - row_max).exp())]
    return *map(_on_device, (out.to(query.dtype), *statistics, torch.empty(0))), 0, 0, 0


def _rotary(x, r1, r2, rotary_mode="half", rotate=None):
    assert all(each.is_contiguous() and each.dtype == x.dtype for each in (x, r1, r2))
    assert r1.shape == r2.shape == (1, x.shape[1], 1, x.shape[3])
    log.append("rotary")
    x, cos, sin = map(_on_host, (x, r1, r2))
    if rotary_mode == "half":
        first, second = x.chunk(2, -1)
        return _on_device(x * cos + torch.cat([-second, first], -1) * sin)
    assert rotary_mode == "interleave"
    return _on_device(x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin)


_fallbacks.fallback(_fallback, "PrivateUse1")
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_library.define(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None,"
    " Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1.,"
    " int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None,"
    " int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    ' bool sync=False, str softmax_layout="") -> (Tensor, Tensor, Tensor, Tensor, int, int, int)'
)
_library.define(
    'npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode="half", Tensor? rotate=None) -> Tensor'
)
_library.impl("npu_fusion_attention", _attention, "PrivateUse1")
_library.impl("npu_rotary_mul", _rotary, "PrivateUse1")
npu_fusion_attention = torch.ops.npu.npu_fusion_attention
npu_rotary_mul = torch.ops.npu.npu_rotary_mul
