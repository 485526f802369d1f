"""Put a table of integers in the place of the floats that choose a patch's row of a position table.

Towers find the row by `bucketize(index / size, boundaries)`. A patch often lies exactly on a boundary, where the last
bit of a float decides, and runtimes divide in their own ways and precisions. So the program's own float ops are run
here, on the host, and the file only compares integers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from vitops._internals import torch as internals

aten = torch.ops.aten

MAX_SIZE = 4096  # This counts the patches along a side of an image. The table has a row for each size.
_INDEX_BITS = 24  # Some runtimes compare integers as floats, which hold this many bits.
_VIEWS = {aten.unsqueeze.default, aten.slice.Tensor, aten.alias.default, aten.clone.default}
_CASTS = {internals.cast_op.get(), aten.to.dtype}
_ARITHMETIC = {aten.mul.Tensor, aten.div.Tensor, aten.reciprocal.default, aten.clamp.default}


def tabulate(program: ExportedProgram) -> None:
    graph = program.graph
    tables: list[tuple[Tensor, Node]] = []
    for node in graph.find_nodes(op="call_function", target=aten.bucketize.Tensor):
        boundaries, fraction = _even_boundaries(node.args[1]), _fraction_under(node.args[0])
        if boundaries is None or fraction is None or node.kwargs != {"right": True}:
            continue
        table = _first_indices(node.args[0], boundaries)
        if not any(torch.equal(table, each) for each, _ in tables):  # Rows and columns share one.
            tables.append((table, _add_constant(program, f"bucket_starts_{len(tables)}", table, node)))
        starts = next(held for each, held in tables if torch.equal(table, each))
        with graph.inserting_before(node):
            index, size = (_integers_of(each) for each in fraction.all_input_nodes)
        node.target, node.args, node.kwargs = torch.ops._vitops.buckets.default, (index, size, starts), {}
    program.graph_module.recompile()


def _even_boundaries(node: Node) -> Tensor | None:
    """The values, if the node is `arange(1 / side, 1, 1 / side)`."""
    if node.target is not aten.arange.start_step or node.all_input_nodes:
        return None
    arguments: Any = node.args
    start, end, step = arguments
    return (
        torch.arange(start, end, step, dtype=node.meta["val"].dtype, device="cpu") if start == step < end == 1 else None
    )


def _is_source(node: Node) -> bool:
    """Whether the node holds integers, which a range may hold as floats."""
    value = node.meta.get("val")
    return node.target is aten.arange.default or (isinstance(value, Tensor) and value.dtype == torch.int64)


def _chain(node: Node) -> list[Node]:
    """The node, and those that it comes from by float ops on one tensor."""
    is_step = not _is_source(node) and node.target in _VIEWS | _CASTS | _ARITHMETIC and len(node.all_input_nodes) == 1
    return [node, *_chain(node.all_input_nodes[0])] if is_step else [node]


def _fraction_under(node: Node) -> Node | None:
    """The node that is `index / size` or `index * (1 / size)`, if `node` is no more than that, clamped or cast."""
    *after, fraction = _chain(node)
    if fraction.target not in (aten.mul.Tensor, aten.div.Tensor) or len(fraction.all_input_nodes) != 2:
        return None
    (*index_steps, index), (*size_steps, size) = map(_chain, fraction.all_input_nodes)
    # This is how `1.0 / size` is traced.
    inverse = [(aten.mul.Tensor, (1,)), (aten.reciprocal.default, ())] if fraction.target is aten.mul.Tensor else []
    is_plain = (
        all(each.target in {*_CASTS, aten.clamp.default} for each in after)
        and all(each.target in _VIEWS for each in index_steps)
        and [(each.target, each.args[1:]) for each in size_steps if each.target not in _VIEWS] == inverse
    )
    return fraction if is_plain and _is_source(index) and _is_source(size) else None


def _evaluate(node: Node, *sources: Tensor) -> Any:
    """The node's value for these integers, which are an index and a size, or below the fraction one of them."""
    if _is_source(node):
        return sources[0].to(node.meta["val"].dtype)
    inputs = node.all_input_nodes
    if len(inputs) == 1:
        values = {inputs[0]: _evaluate(inputs[0], *sources)}
    else:
        values = {each: _evaluate(each, source) for each, source in zip(inputs, sources, strict=True)}
    op: Any = node.target
    if op in _VIEWS:
        return values[inputs[0]]
    return op(*(values[each] if isinstance(each, Node) else each for each in node.args), **node.kwargs)


def _first_indices(fractions: Node, boundaries: Tensor) -> Tensor:
    """For each size and boundary, the lowest index that has reached it. Fractions rise with the index, so we bisect."""
    sizes = torch.arange(MAX_SIZE + 1, device="cpu")[:, None]
    below = sizes.new_zeros(len(sizes), len(boundaries))
    for bit in reversed(range(_INDEX_BITS)):
        below += 2**bit * (_evaluate(fractions, below + 2**bit - 1, sizes) < boundaries)
    return below.int()


def _integers_of(node: Node) -> Node:
    """The integers that the node comes from, in its shape."""
    *steps, found = _chain(node)
    graph = node.graph

    def like(model: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        made = graph.call_function(model.target, args, kwargs)  # type: ignore[arg-type]
        made.meta["val"] = model.meta["val"].long()
        return made

    if found.meta["val"].is_floating_point():
        found = like(found, found.args, {**found.kwargs, "dtype": torch.int64})
    for step in reversed(steps):
        if step.target in _VIEWS:
            found = like(step, (found, *step.args[1:]), dict(step.kwargs))
    return found


def _add_constant(program: ExportedProgram, name: str, value: Tensor, user: Node) -> Node:
    """A program's constants are inputs of its graph, which come before the caller's."""
    graph, specs = program.graph, program.graph_signature.input_specs
    place = next(index for index, spec in enumerate(specs) if spec.kind == InputKind.USER_INPUT)
    with graph.inserting_before(graph.find_nodes(op="placeholder")[place]):
        node = graph.placeholder(name)
    node.meta["val"] = user.meta["val"].new_empty(value.shape, dtype=value.dtype)
    specs.insert(place, InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), name))
    program.constants[name] = value
    return node
