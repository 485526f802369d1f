"""A file has no device, so it is made and checked on the CPU. The caller's model or program stays where it is."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from vitops._internals import torch as internals
from vitops.integrations.onnx.programs import detached, nodes_of
from vitops.integrations.watching import HOOKS, USER_CODE, why_watched


def on_host(program: ExportedProgram) -> ExportedProgram:
    """The program, or if any of it is on another device, a copy on the CPU."""
    values = internals.pytree.get().tree_leaves([node.meta.get("val") for node in nodes_of(program)])
    if all(each.is_cpu for each in values if isinstance(each, Tensor)):
        return program
    # This gives a graph of our own, in which an autocast region has become its casts, which need no device.
    traced = detached(program.run_decompositions({}))
    traced.example_inputs = program.example_inputs
    return move_to_device_pass(traced, "cpu")


@contextmanager
def weights_on_host(model: nn.Module) -> Iterator[None]:
    """Lend the modules copies on the CPU, since a trace on another device names and orders its sizes differently.

    Hooks and a user's code may hold to the device. Such a model is traced where it is, and its program is moved.
    """
    copies: dict[Tensor, Tensor] = {}
    lent = []
    try:
        for module in () if why_watched(HOOKS | USER_CODE, list(model.modules())) else model.modules():
            for name, x in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if not x.is_cpu:
                    if x not in copies:
                        copy = x.detach().cpu()
                        copies[x] = nn.Parameter(copy, x.requires_grad) if isinstance(x, nn.Parameter) else copy
                    lent.append((module, name, x))
                    setattr(module, name, copies[x])
        yield
    finally:
        for module, name, x in lent:
            setattr(module, name, x)
