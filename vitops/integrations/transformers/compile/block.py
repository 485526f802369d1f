"""A block's forward: compiled where that is safe and succeeds, and otherwise as it is."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vitops._internals import torch as internals
from vitops._internals.transformers import checkpoint_function
from vitops.integrations.transformers import inspection, overrides
from vitops.integrations.transformers.arguments import Arguments, bind
from vitops.integrations.transformers.compile import obstacles
from vitops.integrations.transformers.compile.compiler import Compiler
from vitops.integrations.transformers.notices import Notices
from vitops.integrations.transformers.parts.attention import Attention
from vitops.integrations.transformers.tracing import Recording, is_traced
from vitops.integrations.transformers.watch import Latest

RUNS_UNCOMPILED = "a block runs uncompiled"

_mark_dynamic = internals.mark_dynamic.or_else(lambda x, dim: None)
_CompileError = internals.compile_error.or_else(())


@dataclass
class CompiledBlock:
    compiler: Compiler
    attention: Attention
    names: tuple[str, ...]  # of the block's positional parameters
    notices: Notices
    latest: Latest
    recording: Recording
    why_uncompiled: str | None = None  # in its last call


def forward(block: Any, state: CompiledBlock, /, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(state.names, args, kwargs)
    states = arguments[state.names[0]] if arguments else None
    # Under a tracer it is part of a larger graph. A single token would get a graph of its own.
    if not arguments or not isinstance(states, Tensor) or is_traced(states) or states.shape[:-1].numel() < 2:
        return type(block).forward(block, *args, **kwargs)
    arguments["hidden_states"] = states
    # A vouched call comes from a pass that has just looked at the tower.
    findings = state.latest.findings if state.attention.is_vouched(arguments) else None
    settled = findings.kept if findings and findings.is_all_unobserved else {}
    mark = id(block), torch.is_grad_enabled(), states.dtype
    is_settled = mark in settled and not state.compiler.failures
    if is_settled:
        cause = obstacles.in_the_process(block, state.recording) or state.attention.why_inexpressible(
            settled[mark], arguments
        )
    else:
        cause = _why_uncompiled(block, state, arguments)
    if cause is None:
        try:
            out = _run_compiled(block, state, arguments, args, kwargs, is_settled)
        except Exception as error:
            if state.compiler.is_strict or not internals.is_from_compiling(error, _CompileError):
                raise
            cause = f"torch.compile cannot take it ({_first_line(error)})"
        else:
            if not is_settled:
                settled[mark] = getattr(block, state.attention.name)
            state.why_uncompiled = None
            return out
        out = type(block).forward(block, *args, **kwargs)  # if this raises too, the fault was the input's
        state.compiler.failures[_kind(block, arguments)] = cause
        _note(state, cause)
        return out
    _note(state, cause)
    return type(block).forward(block, *args, **kwargs)


def _why_uncompiled(block: nn.Module, state: CompiledBlock, arguments: Arguments) -> str | None:
    if cause := obstacles.in_the_process(block, state.recording) or obstacles.in_the_block(block, state.attention):
        return cause
    module = getattr(block, state.attention.name)
    # What another kind of block hands its attention is found out by tracing it.
    if inspection.is_library_code(type(block).forward):
        cause = overrides.state_of(module).why_stock(module, arguments, is_observed=False)
    failures = state.compiler.failures
    return cause or (failures.get(_kind(block, arguments)) if failures else None)


def _run_compiled(
    block: nn.Module,
    state: CompiledBlock,
    arguments: Arguments,
    args: tuple[Any, ...],
    kwargs: Arguments,
    is_settled: bool,
) -> Any:
    """`is_settled`: it has run compiled before, holds only library code, and has not changed since."""
    states, attention, call = arguments["hidden_states"], state.attention, None
    if is_settled or inspection.is_library_code(type(block).forward):
        call = attention.block_call(block, states, arguments, is_all_stock=is_settled)
    if not is_settled:
        for x, dim in attention.growing(*call) if call else attention.growing(states, arguments):
            _mark_dynamic(x, dim)
    if call is None:
        return state.compiler.function(block, args, kwargs)
    out = state.compiler.function(block, (call.states,), call.keywords)
    return out if call.states is states else out.view(states.shape)


def _kind(block: nn.Module, arguments: Arguments) -> Hashable:
    """What a failure to compile may depend on."""
    states = arguments["hidden_states"]
    modules = tuple((type(each), *sorted(name for name, _ in each.named_children())) for each in block.modules())
    weights = tuple((type(each), each.dtype) for each in block.parameters())
    mode = block.training, torch.is_grad_enabled(), states.dtype, states.device
    return modules, weights, mode, id(checkpoint_function(block)), tuple(arguments)


def _note(state: CompiledBlock, cause: str) -> None:
    state.why_uncompiled = cause
    state.notices.give(RUNS_UNCOMPILED, cause)


def _first_line(error: Exception) -> str:
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
