"""opcheck of our ops, on whichever backends the default choice picks."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import torch

from vitops.cli.check.tasks import Task
from vitops.testing import opcheck
from vitops.testing._samples import samples


def plan(names: Sequence[str], dtypes: Sequence[torch.dtype], device: torch.device) -> Iterator[Task]:
    for dtype, name in product(dtypes, names):
        yield Task("default", device, dtype, "opcheck", f"opcheck of {name}", partial(check, name, dtype, device))


def check(op_name: str, dtype: torch.dtype, device: torch.device) -> None:
    for arguments in samples(op_name, dtype, device):
        opcheck(getattr(torch.ops.vitops, op_name), arguments)
