"""`describe`: the records that `patch` keeps on a model's encoders, in words."""

from collections.abc import Iterator

from torch import nn

from vitops.integrations import linear_layers, overrides, serving
from vitops.integrations.encoders import towers_and_stacks
from vitops.integrations.int8 import candidates, quantizing
from vitops.integrations.records import Account, Record, grouped
from vitops.integrations.transformers.implementations import OUR_NAME, implementation_of
from vitops.integrations.transformers.interface.selecting import attention_modules, selection_of


def account_of(model: nn.Module) -> str:
    paths = {module: path or "the model" for path, module in model.named_modules()}
    (towers, stacks), sections = towers_and_stacks(model), {}
    for tower in towers:
        heading = f"{type(tower.module).__name__}, of the family {tower.family.name}"
        sections[tower.module] = [heading, *_lines(tower.module, dict(enumerate(tower.blocks())))]
    for stack in stacks:
        kinds = ", ".join(dict.fromkeys(type(each).__name__ for each in stack.blocks.values()))
        sections[stack.container] = [f"a {'decoder' if stack.is_decoder else 'stack'} of {kinds}"]
        is_left = stack.is_decoder and not serving.is_on_a_cpu(stack.container)
        sections[stack.container] += ["left as it is off a CPU"] if is_left else _lines(stack.container, stack.blocks)
    for part in candidates.find_parts(model):
        if account := list(quantizing.account_of(part)):
            sections.setdefault(part.module, ["an output head"]).extend(account)
    lines = [f"{paths[module]}: " + "\n  ".join(section) for module, section in sections.items()]

    encoders = sections.keys() - {each.container for each in stacks if each.is_decoder}
    served = {each for module in encoders if overrides.kept(module, Record) for each in module.modules()}
    others = [each for each in attention_modules(model) if each not in served]
    selections = [x for each in others if (x := selection_of(each)) and not x.is_by_name and not x.is_a_decoders]
    named = sum(implementation_of(each.config) == OUR_NAME for each in others)
    if not lines and not named:
        lines = [str(serving.NothingToServeError(model))]
    lines += [f"attention_only: {len(selections)} modules use the attention of vitops"] * bool(selections)
    lines += [f'attn_implementation="{OUR_NAME}": {named} modules use the attention of vitops'] * bool(named)
    notices = dict.fromkeys(each.notices for each in selections)
    return "\n".join(lines + [f"  warned: {text}" for each in notices for text in Record(each).warnings()])


def _lines(encoder: nn.Module, blocks: dict[int, nn.Module]) -> Iterator[str]:
    if (record := overrides.kept(encoder, Record)) is None:
        yield "not patched"
        return
    if count := linear_layers.count_sped_up(encoder, record.has_steps):  # A cast since `patch` changes it.
        inputs = "a few tokens" if record.has_steps else "large inputs"
        yield f"linear layers: {count} take a faster product for {inputs} on this processor"
    # A block that was put in later has no account.
    accounts = {index: overrides.kept(block, Account) or Account() for index, block in blocks.items()}
    yield from (f"{name}: {text}" for name, text in grouped(accounts).items())
    state = overrides.state_of(encoder)
    if graphs := getattr(getattr(state, "watch", None), "graphs", None):
        yield f"CUDA graphs: {len(graphs.recorded)} recorded"
    if (splitter := getattr(state, "splitter", None)) and splitter.is_asked:
        yield f"split: {splitter}"
    yield from (f"warned: {text}" for text in record.warnings())
