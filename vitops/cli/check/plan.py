"""Which checks a backend gets, and on which device."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import torch

from vitops.cli.check import gpu, registration, steps, tower, tower_calls
from vitops.cli.check.tasks import NotApplicableError, Task
from vitops.kernels.backend import Backend
from vitops.kernels.choice import registry
from vitops.kernels.choice.explain import explain
from vitops.kernels.triton.interpreter import is_interpreted
from vitops.testing import CASES
from vitops.testing._case import Case
from vitops.testing._rotary_case import RotaryCase
from vitops.testing._samples import op_names
from vitops.testing._triton_interpreter import repaired

# Other backends read the offsets on the host, or may, so they wait and cannot be captured in a graph.
_MORE_CHECKS = {
    "cudnn": gpu.CHECKS_WITHOUT_WAITING,
    **dict.fromkeys(("flash_attn", "torch_flash", "triton"), gpu.CHECKS_WITHOUT_WAITING | gpu.CHECKS_OF_OFFSETS),
}


def for_backend(backend: Backend, devices: Sequence[torch.device], dtypes: Sequence[torch.dtype]) -> Iterator[Task]:
    device = next((each for each in devices if _takes_a_case(backend, each, dtypes)), devices[0])
    for dtype, group, case in product(dtypes, ("forward", "backward"), CASES):
        check = partial(_check_case, case, backend.name, dtype, device, group == "backward")
        yield Task(backend.name, device, dtype, group, case.name, check)
    if backend.attention is not None:
        for dtype, name in product(dtypes, tower_calls.LENGTHS):
            check = partial(tower_calls.check, name, backend.name, dtype, device)
            yield Task(backend.name, device, dtype, "as in a tower", f"a tower's {name}", check)
        for dtype in dtypes:
            check = partial(steps.cached_attention, backend.name, dtype, device)
            yield Task(backend.name, device, dtype, "a step", "attention over a cache", check)
    if device.type == "cuda" and backend.attention is not None and not _is_interpreted(backend.name):
        for dtype, (name, function) in product(dtypes, (gpu.CHECKS | _MORE_CHECKS.get(backend.name, {})).items()):
            yield Task(backend.name, device, dtype, "on a GPU", name, partial(function, backend.name, dtype, device))


def for_default_choice(device: torch.device, dtypes: Sequence[torch.dtype]) -> Iterator[Task]:
    for dtype, (name, function) in product(dtypes, steps.PRODUCTS.items()):
        yield Task("default", device, dtype, "a step", name, partial(function, dtype, device))
    if device.type != "cuda":
        return
    dtype = dtypes[0]
    for name, check in tower.CHECKS.items():
        yield Task("default", device, dtype, "on a GPU", name, partial(check, dtype, device))
    yield from registration.plan(op_names(), [dtype], device)


def _takes_a_case(backend: Backend, device: torch.device, dtypes: Sequence[torch.dtype]) -> bool:
    if backend.name == "cudnn":  # which wants a tower's offsets, and is asked on a GPU alone
        return device.type == "cuda"
    with registry.use_backend(backend.name), repaired():
        return any(
            explain(getattr(torch.ops.vitops, case.op), *case.arguments(dtype, device)).backend == backend.name
            for case, dtype in product(CASES, dtypes)
            if not case.large
        )


def _is_interpreted(name: str) -> bool:
    return name == "triton" and is_interpreted()


def _check_case(case: Case, name: str, dtype: torch.dtype, device: torch.device, backward: bool) -> None:
    backend = registry.find(name)
    kernel = "rotary" if isinstance(case, RotaryCase) else "attention"
    # `use_backend` leaves a missing kernel to the default backend, whose pass would say nothing of this one.
    if getattr(backend, kernel) is None and not (backward and kernel == "attention" and backend.attention_backward):
        raise NotApplicableError(f"has no {kernel} kernel")
    if lacking := case.lacking_in(name):
        raise NotApplicableError(f"lacks the feature {min(lacking)}")
    if case.large and _is_interpreted(name):
        raise NotApplicableError("too large for Triton's interpreter")
    case.check(name, dtype, device, backward=backward)
