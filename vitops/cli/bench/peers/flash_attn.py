"""Each version of flash-attn through its public function, with none of our adapter around it."""

from functools import partial
from typing import Any

from torch import Tensor

from vitops.cli.bench.peers.peer import Attend, Peer
from vitops.cli.bench.peers.pytorch import require_half_precision
from vitops.cli.bench.workloads import Pack
from vitops.kernels.flash import versions
from vitops.kernels.flash.versions import Version


def _function(version: Version) -> Any:
    if isinstance(state := versions.load(version), str):
        raise ImportError(f"it {state}")
    return versions.first_installed(version.modules).flash_attn_varlen_func


def _prepare(version: Version, pack: Pack) -> Attend:
    require_half_precision(pack)
    function, offsets, longest = _function(version), pack.offsets, max(pack.lengths)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = function(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_seqlen_q=longest, max_seqlen_k=longest)
        return out[0] if isinstance(out, tuple) else out

    return attend


PEERS = {
    f"flash-attn-{version.number}": Peer({"": partial(_prepare, version)}, ("cuda",), partial(_function, version))
    for version in versions.ALL
}
