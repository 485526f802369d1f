"""Time one attention job: vitops, its backends, and the peers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from einops import rearrange
from torch import Tensor

import vitops
from vitops._internals import torch as internals
from vitops.cli.bench import machine, workloads
from vitops.cli.bench.expected import TOLERANCES, Expected
from vitops.cli.bench.jobs import Job
from vitops.cli.bench.peers import LOOP, Peer
from vitops.cli.bench.peers.peer import Attend
from vitops.cli.bench.race import Race, Settings, UnsuitedError, Work
from vitops.cli.bench.results import OURS, Result
from vitops.cli.bench.workloads import Pack
from vitops.cli.options import DTYPES
from vitops.kernels.choice import registry
from vitops.kernels.known_offsets import known_offsets

_HEADS = 16
# The work's arithmetic in forward passes, and its traffic in tensors of q's size.
_COSTS = {"backward": (2.5, 8), "training": (3.5, 12)}
_FORWARD_COST = (1, 4)


def measure(
    job: Job,
    device: torch.device,
    peers: Mapping[str, Peer],
    backends: Sequence[str],
    patches: int | None,
    runs: int,
    with_default: bool = True,
) -> Result:
    dtype, differentiated, fused = DTYPES[job.dtype], job.work in _COSTS, job.work == "fused"
    # One head in one segment is the worst case for scratch memory that is kept per segment and head.
    heads = 1 if job.work == "memory" else _HEADS
    pack = workloads.pack(job.workload, heads, job.head_size, dtype, device, None if job.work == "call" else patches)
    q = pack.qkv[:, 0]
    grad_out = pack.qkv.flip(0)[:, 2].contiguous() if differentiated else None
    as_work = partial(_as_work, job.work, pack, grad_out)

    contenders: dict[str, Settings] = {}
    for backend in (None, *backends) if with_default else backends:
        contenders[f"{OURS} {backend}" if backend else OURS] = {"": partial(as_work, partial(_ours, job.work, backend))}
    for name, peer in peers.items():
        if job.has_peers and (job.work != "call" or name == LOOP or device.type == "cuda"):
            rotate = None if not fused else _eager_rotary if name == LOOP else vitops.rotary_qk
            contenders[name] = {
                setting: partial(as_work, partial(_peer, prepare, rotate, differentiated and not peer.has_backward))
                for setting, prepare in peer.settings.items()
            }

    peak = machine.peak_flops(dtype, device)
    expected = Expected(pack, fused, grad_out)
    entries = Race(device, expected.error_of, TOLERANCES[dtype], runs).run(contenders)
    forwards, tensors = _COSTS.get(job.work, _FORWARD_COST)
    return Result(
        job.work,
        job.workload,
        job.dtype,
        heads,
        job.head_size,
        tokens=len(q),
        segments=len(pack.lengths),
        depth=None,
        flops=forwards * 4 * heads * job.head_size * sum(length**2 for length in pack.lengths),
        bytes=tensors * q.nbytes + (2 * pack.cos.nbytes if fused else 0),
        peak_flops=peak and max(peak, machine.peak_flops(dtype, device) or 0),
        entries=entries,
    )


def _ours(work: str, backend: str | None, pack: Pack) -> Attend:
    """With offsets as a patched tower gives them."""
    kernel = "attention_backward" if work in _COSTS else "attention"
    if backend and getattr(registry.find(backend), kernel) is None:  # the default would be timed in its name
        raise UnsuitedError(f"has no {kernel} kernel")
    offsets = known_offsets(pack.offsets.tolist(), pack.offsets.device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if work == "fused":
            return vitops.rotary_attention(q, k, v, pack.cos, pack.sin, offsets)
        return vitops.varlen_attention(q, k, v, offsets)

    return vitops.use_backend(backend)(attend) if backend else attend


def _peer(
    prepare: Callable[[Pack], Attend], rotate: Callable[..., Sequence[Tensor]] | None, lacks_backward: bool, pack: Pack
) -> Attend:
    if lacks_backward:
        raise UnsuitedError("has no backward")
    attend = prepare(pack)
    if rotate is None:
        return attend

    def rotate_and_attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k = rotate(q, k, pack.cos, pack.sin)
        return attend(q, k, v)

    return rotate_and_attend


def _eager_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """As model code has it: in float32, with full-width tables and a copy that swaps the halves."""
    cos, sin = (rearrange([table, table], "half token pair -> token 1 (half pair)") for table in (cos, sin))
    rotated = []
    for x in (q.float(), k.float()):
        first, second = x.chunk(2, dim=-1)
        rotated.append((x * cos + torch.cat([-second, first], dim=-1) * sin).to(q.dtype))
    return rotated


def _as_work(work: str, pack: Pack, grad_out: Tensor | None, prepare: Callable[[Pack], Attend]) -> Work:
    attend = prepare(pack)
    q, k, v = (x.detach().requires_grad_(grad_out is not None) for x in pack.qkv.unbind(1))
    if work == "backward":
        # A compiled backward may otherwise reuse its saved tensors' memory, and so run only once.
        keeping_saved_tensors = internals.functorch_config.get().patch(donated_buffer=False)
        out = keeping_saved_tensors(attend)(q, k, v)
        return keeping_saved_tensors(lambda: torch.autograd.grad(out, (q, k, v), grad_out, retain_graph=True))
    if work == "training":
        return lambda: (out := attend(q, k, v), *torch.autograd.grad(out, (q, k, v), grad_out))
    return lambda: (attend(q, k, v),)
