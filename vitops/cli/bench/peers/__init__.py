"""Other ways to compute packed attention."""

from collections.abc import Sequence

import torch

from vitops.cli.bench.peers import flash_attn, onnxruntime, openvino, pytorch, zentorch
from vitops.cli.bench.peers.peer import Peer
from vitops.cli.errors import UsageError, first_line

LOOP = "sdpa-loop"

PEERS: dict[str, Peer] = {
    LOOP: pytorch.LOOP,
    "sdpa-masked": pytorch.MASKED,
    "flex": pytorch.FLEX,
    "torch-flash": pytorch.FLASH,
    "cudnn": pytorch.CUDNN,
    **flash_attn.PEERS,
    "openvino": openvino.PEER,
    "onnxruntime": onnxruntime.PEER,
    "zentorch": zentorch.PEER,
}


def find(names: Sequence[str] | None, device: torch.device) -> tuple[dict[str, Peer], dict[str, str]]:
    """Of `names`, or of the device's default peers: those that load, and why each other one does not."""
    present, absent = {}, {}
    for name in names or [name for name, peer in PEERS.items() if device.type in peer.default_on]:
        try:
            PEERS[name].load()
        except Exception as error:  # a broken optional package can raise anything on import
            if names:
                raise UsageError(f"peer {name} cannot be loaded: {first_line(error)}") from error
            absent[name] = first_line(error)
        else:
            present[name] = PEERS[name]
    return present, absent
