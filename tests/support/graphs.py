"""A stand-in for a CUDA graph."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Each waits for a GPU, or copies to it from the host.
_NOT_IN_A_CAPTURE = ("aten._local_scalar_dense", "aten.nonzero", "aten.lift_fresh", "aten.unique", "aten.equal")


class Graph(TorchDispatchMode):
    """Records each op, and replays it on the same buffers."""

    bakes_offsets = False

    def __init__(self, may_read=True):
        super().__init__()
        self.nodes, self.may_read = [], may_read

    @classmethod
    def ignore_compile_internals(cls):
        """Compiled code then stays compiled under this mode, which sees the ops that it runs."""
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # On torch 2.11, Dynamo's guards check a Python float by way of such a tensor, which would stay on the host.
        if str(op).startswith(_NOT_IN_A_CAPTURE) and (args[0].dtype, args[0].dim()) == (torch.float64, 0):
            return op(*args, **kwargs or {})
        assert self.may_read or not str(op).startswith(_NOT_IN_A_CAPTURE), f"{op} cannot be captured"
        if self.bakes_offsets:
            args = [x.clone() if getattr(x, "dtype", None) == torch.int32 else x for x in args]
        results = op(*args, **kwargs or {})
        if not op.is_view:
            self.nodes.append((op, args, kwargs or {}, results))
        return results

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, results in self.nodes:
            for buffer, value in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
                buffer.copy_(value)
