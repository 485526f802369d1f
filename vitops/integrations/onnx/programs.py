"""Read and copy an exported program."""

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node


def nodes_of(program: ExportedProgram) -> list[Node]:
    """The nodes of its graph, and of the graphs inside that."""
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def detached(traced: ExportedProgram) -> ExportedProgram:
    """`run_decompositions` leaves its result with the very dictionaries of weights that the caller's program has."""
    return ExportedProgram(
        traced.graph_module,
        traced.graph,
        traced.graph_signature,
        dict(traced.state_dict),
        traced.range_constraints,
        traced.module_call_graph,
        traced.example_inputs,
        dict(traced.constants),
    )
