"""Give a model's towers compiled blocks."""

from typing import Any

import torch
from torch import Tensor, nn

from vitops.integrations.transformers import overrides
from vitops.integrations.transformers.arguments import positional_names
from vitops.integrations.transformers.compile import block as compiled_block
from vitops.integrations.transformers.compile import linear
from vitops.integrations.transformers.compile.compiler import Compiler
from vitops.integrations.transformers.patch import forward as patched_tower
from vitops.integrations.transformers.patch.patching import patch_towers


def compile_towers(model: nn.Module, options: dict[str, Any]) -> None:
    compiler = Compiler(options)  # a bad option fails before any change
    for tower, patched in patch_towers(model):
        patched.compiler, patched.watch.has_compiled_blocks = compiler, True
        patched.watch.graph_notices = patched.notices if compiler.wants_graphs else None
        if overrides.state_of(tower.module) is patched:
            overrides.override(tower.module, _forward, patched)
        linear.speed_up(tower)
        for block in tower.attention_blocks():
            if overrides.has_foreign_forward(block):
                cause = f"{type(block).__name__}.forward has been replaced on the instance"
                patched.notices.give(compiled_block.RUNS_UNCOMPILED, cause)
                continue
            names = positional_names(type(block).forward)
            state = compiled_block.CompiledBlock(
                compiler,
                tower.family.attention,
                names,
                patched.notices,
                patched.watch.latest,
                patched.attention.recording,
            )
            overrides.override(block, compiled_block.forward, state)


def _forward(tower: Any, patched: patched_tower.PatchedTower, /, *args: Any, **kwargs: Any) -> Any:
    pixels = args[0] if args else kwargs.get(patched.names[0])
    if torch.compiler.is_dynamo_compiling() or not isinstance(pixels, Tensor):
        return patched_tower.forward(tower, patched, *args, **kwargs)
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    with patched.compiler.one_pass((*modes, torch.is_autocast_enabled("cuda"), pixels.dtype, pixels.device)):
        return patched_tower.forward(tower, patched, *args, **kwargs)
