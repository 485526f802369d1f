"""`describe`: what vitops has done to a model."""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from vitops.integrations.transformers import inspection, overrides
from vitops.integrations.transformers.compile import obstacles
from vitops.integrations.transformers.compile.block import RUNS_UNCOMPILED, CompiledBlock
from vitops.integrations.transformers.families import Tower, find_towers
from vitops.integrations.transformers.interface import selecting
from vitops.integrations.transformers.parts.attention import Patched


def account_of(model: nn.Module) -> str:
    paths = {module: path for path, module in model.named_modules()}
    lines = []
    for tower in find_towers(model):
        name = type(tower.module).__name__
        lines.append(f"{paths[tower.module] or 'the model'}: {name}, of the family {tower.family.name}")
        lines += [f"  {line}" for line in _tower_lines(tower)]
    if not lines:
        lines.append(f"{type(model).__name__} holds no vision tower that vitops knows")
    if selected := sum(map(selecting.is_selected, paths)):
        lines.append(f"attention_only: {selected} modules use the attention of vitops")
    return "\n".join(lines)


def _tower_lines(tower: Tower) -> Iterator[str]:
    states = {path: overrides.state_of(module) for path, module in tower.module.named_modules()}
    states = {path: state for path, state in states.items() if state is not None}
    if not states:
        yield "not patched"
        return
    outside_blocks = [path or "forward" for path in states if not path.startswith(f"{tower.family.blocks}.")]
    yield f"patched: {', '.join(outside_blocks) or 'nothing outside the blocks'}"
    if not inspection.has_stock_forward(tower.module):
        yield "its forward is not transformers' own, and runs as it is"
    blocks_by_status = defaultdict(list)
    attending = tower.attention_blocks()
    for index, block in enumerate(tower.blocks()):
        status = _attention_status(tower, block) if block in attending else "no attention"
        blocks_by_status[f"{status}; {_compile_status(block)}"].append(index)
    for status, indices in blocks_by_status.items():
        yield f"{'block' if len(indices) == 1 else 'blocks'} {_ranges(indices)}: {status}"
    if (patched := overrides.state_of(tower.module)) and patched.watch.graph_notices:
        graphs = (findings := patched.watch.latest.findings) and findings.kept.get("graphs")
        yield f"CUDA graphs: {len(graphs.recorded) if graphs else 0} recorded"
    notices = next((state.notices for state in states.values() if hasattr(state, "notices")), None)
    for cause, effect in notices.given.items() if notices else ():
        if effect != RUNS_UNCOMPILED or not any(cause in status for status in blocks_by_status):
            yield f"warned: {effect}, because {cause}"


def _attention_status(tower: Tower, block: nn.Module) -> str:
    module = getattr(block, tower.family.attention.name, block)
    if any(isinstance(overrides.state_of(each), Patched) for each in module.modules()):
        return "attention patched"
    if inspection.has_stock_forward(module) and type(module).__name__.endswith("Attention"):
        return "attention not patched"
    return f"attention left as it is, because {type(module).__name__}.forward is not transformers' own"


def _compile_status(block: nn.Module) -> str:
    state = overrides.state_of(block)
    if not isinstance(state, CompiledBlock):
        return "not compiled"
    if cause := obstacles.in_the_block(block, state.attention):
        return f"runs uncompiled, because {cause}"
    return f"last ran uncompiled, because {state.why_uncompiled}" if state.why_uncompiled else "compiled"


def _ranges(indices: list[int]) -> str:
    starts = [index for index in indices if index - 1 not in indices]
    ends = [index for index in indices if index + 1 not in indices]
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
