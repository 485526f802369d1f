"""Count what a piece of code asks of a device: kernel calls, bytes written, and waits."""

from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from vitops.kernels import devices

_ALLOCATIONS = ("empty", "new_empty", "_unsafe_view", "set_", "resize_")
# The host needs a value, or the size of a result depends on values.
_READS = ("_local_scalar_dense", "equal", "is_nonzero", "nonzero", "unique", "_unique", "masked_select")
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


@dataclass
class Work:
    kernels: list = field(default_factory=list)
    written: int = 0
    waits: list = field(default_factory=list)


def _tensors(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


class Counting(TorchDispatchMode):
    """It looks inside our ops, except on a CPU, where each is one call of our C++."""

    def __init__(self, device, work):
        super().__init__()
        self.device, self.work = torch.device(device), work

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.name().partition("::")[2]
        given = _tensors(args, kwargs)
        if op.namespace == "vitops" and not all(x.is_cpu for x in given):
            with self:
                return op.redispatch(_CPU_KEYS, *args, **kwargs)
        results = op(*args, **kwargs)
        here = [x for x in _tensors(results) if x.device.type == self.device.type]
        if name == "lift_fresh" and here and not here[0].is_cpu:  # `torch.tensor` has copied it there.
            self.work.waits.append(name)
        if op.is_view or name.startswith(_ALLOCATIONS) or not (here or any(x.device == self.device for x in given)):
            return results
        self.add(name, here)
        if self.device.type != "cpu" and self._waits(name, args, kwargs, given, results):
            self.work.waits.append(name)
        return results

    def add(self, name, results, calls=1):
        self.work.kernels += [name] * calls
        self.work.written += sum(x.numel() * x.itemsize for x in results if x.numel() > 2)  # A seed is not written.

    def _waits(self, name, args, kwargs, given, results):
        if name in ("_to_copy", "copy_"):
            source, non_blocking = (
                (args[1], any(args[2:])) if name == "copy_" else (args[0], kwargs.get("non_blocking"))
            )
            if source.is_cpu and non_blocking and devices.architecture(self.device) == "mps":
                results.zero_()  # Metal reads the host's pages later, by when they may hold anything.
            return source.is_cpu != results.is_cpu and not non_blocking
        if name.startswith("index") and any(x.dtype == torch.bool or (x.is_cpu and x.dim()) for x in _tensors(args[1])):
            return True
        return name.startswith(_READS) or (name == "repeat_interleave.Tensor" and kwargs.get("output_size") is None)


def as_kernels(function, calls):
    """Have a stand-in count as that many calls of a kernel, which write its results and no more."""

    def kernel(call):
        with _disable_current_modes():
            results = function(call)
        if isinstance(mode := _get_current_dispatch_mode(), Counting):
            mode.add(function.__name__, results, calls)
        return results

    return kernel
