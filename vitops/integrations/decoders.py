"""Which stacks may be decoders. `quantize` leaves those alone, so in doubt a stack is one: that loses only speed."""

import inspect
import re
from functools import lru_cache
from types import FunctionType

from torch import nn

from vitops.integrations.blocks.stacks import Stack
from vitops.integrations.source import LIBRARIES, functions_reached, is_library_code, names_in

_A_DECODER = re.compile(r"decoder|causal|lmhead|(?<!seg)gpt|cross(?!vit|former)", re.IGNORECASE)
_AN_ENCODER = re.compile(r"encoder", re.IGNORECASE)
_A_TOWER = re.compile(r"vision|visual|image|audio|speech|tower", re.IGNORECASE)
# A triangle of a mask, or a flag that is neither False nor just handed on, by keyword or by position.
_CAUSAL_CODE = re.compile(
    r"\btri[lu]_?\b|subsequent_mask|causal(: bool)? *= *(?! |False|None|[\w.]*causal\b)|_attention\(.*, True\)"
)


def possible_decoders(stacks: list[Stack], model: nn.Module) -> list[Stack]:
    paths = {module: path for path, module in model.named_modules()}
    return [each for each in stacks if _may_be_a_decoder(each, model, paths[each.container], stacks)]


def _may_be_a_decoder(stack: Stack, model: nn.Module, path: str, stacks: list[Stack]) -> bool:
    """The blocks are asked first, and then each module around them, outwards. `path` is the container's."""
    blocks = list(stack.blocks.values())
    kinds: set[type] = {type(each) for block in blocks for each in block.modules()}
    if stack.is_decoder or "decoder" in path or any(map(_is_causal, kinds)):
        return True
    if "mems" in inspect.signature(type(blocks[0]).forward).parameters:  # XLNet's name for its cache
        return True
    names = path.split(".") if path else []
    around = [(names[depth - 1], model.get_submodule(".".join(names[:depth]))) for depth in range(len(names), 0, -1)]
    around = [("", blocks[0]), *around, ("", model)]
    others = {each.container for each in stacks if each is not stack}
    # A user's model that predicts tokens does so with its only stack, whatever that is called.
    if not _A_TOWER.search(path) and any(_predicts(each) and others.isdisjoint(each.modules()) for _, each in around):
        return True
    for name, module in around:
        kind: type = type(module)
        words = f"{name} {kind.__name__}"
        if _A_DECODER.search(words):
            return True
        if _AN_ENCODER.search(words):
            return False
        if hasattr(kind, "generate") or _predicts(module):
            return True
        if _A_TOWER.search(words):
            return False
    return False


def _predicts(module: nn.Module) -> bool:
    kind: type = type(module)
    has_signs = hasattr(kind, "generate") or "lm_head" in dict(module.named_children()) or _is_causal(kind)
    return has_signs and not kind.__module__.startswith(LIBRARIES)


@lru_cache(maxsize=1024)
def _is_causal(kind: type) -> bool:
    """Whether a user's own code seems to hide later tokens. The libraries' modules say so by a flag."""
    parameters = inspect.signature(kind.forward).parameters  # type: ignore[attr-defined]
    if any("causal" in name and each.default is False for name, each in parameters.items()):
        return False
    functions = {*functions_reached(kind), kind.__init__}  # type: ignore[misc]
    return any(_CAUSAL_CODE.search(_text_of(each)) for each in functions if _is_a_users(each))


def _is_a_users(function: object) -> bool:
    return isinstance(function, FunctionType) and not is_library_code(function)


def _text_of(function: FunctionType) -> str:
    try:
        return inspect.getsource(function)
    except OSError:  # It was typed at a prompt, so the value of a keyword cannot be read.
        code = function.__code__
        return " ".join(names_in(code)) + " causal=True" * ("causal'" in repr(code.co_consts))


def output_heads(model: nn.Module) -> list[nn.Linear]:
    """The layers that turn a decoder's output into logits."""
    embeddings = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    named = {each.get_output_embeddings() for each in model.modules() if hasattr(type(each), "get_output_embeddings")}  # type: ignore[operator]
    return [
        each
        for path, each in model.named_modules()
        if isinstance(each, nn.Linear)
        and (each in named or path.endswith("lm_head") or id(getattr(each, "weight", None)) in embeddings)
    ]
