"""A stand-in for torch_npu: a simulated device named "npu", and the two ops that the plugin calls."""

import torch

from tests.support.simulated_device import log, on_device, on_host
from vitops.testing import _oracle as oracle

npu = torch.npu
HEAD_SIZE = 128

_library = torch.library.Library("npu", "DEF")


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
        *(on_host(x).double() for x in (query, key, value)), *lengths, options.get("scale", 1.0)
    )
    row_max = lse.T.floor()  # any split of lse will do
    statistics = [x[..., None].repeat(1, 1, 8).float() for x in (row_max, (lse.T - row_max).exp())]
    return *map(on_device, (out.to(query.dtype), *statistics, torch.empty(0))), 0, 0, 0


def _rotary(x, r1, r2, rotary_mode="half", rotate=None):
    assert all(each.is_contiguous() and each.dtype == x.dtype for each in (x, r1, r2))
    assert r1.shape == r2.shape == (1, x.shape[1], 1, x.shape[3])
    log.append("rotary")
    x, cos, sin = map(on_host, (x, r1, r2))
    if rotary_mode == "half":
        first, second = x.chunk(2, -1)
        return on_device(x * cos + torch.cat([-second, first], -1) * sin)
    assert rotary_mode == "interleave"
    return on_device(x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin)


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
