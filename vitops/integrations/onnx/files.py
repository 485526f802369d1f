"""Put a model, and its weights if they do not fit in it, in the place of an older one: all of it or nothing."""

import glob
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxscript import ir

_MAX_INNER_BYTES = 1900 * 2**20  # protobuf holds 2 GiB, the graph included
_TAG_LENGTH = 8


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write. Each export names its weights anew, so the older model is whole up to the last step."""
    path = path.resolve()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"path must name a file in a folder that exists, got {path}")
    with tempfile.TemporaryDirectory(prefix=".vitops-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        older = list(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * _TAG_LENGTH}.data"))
        for weights in draft.parent.glob("*.data"):
            if weights != draft:
                weights.replace(path.with_name(weights.name))
        draft.replace(path)
    for weights in older:
        weights.unlink(missing_ok=True)


def save(model: Any, path: Path) -> None:
    names = set()
    for index, node in enumerate(model.graph.all_nodes()):
        node.metadata_props.clear()  # the exporter's stack traces, with the paths of this computer
        if node.name in names:  # A check is named by its message, and ONNX Runtime takes no name twice.
            node.name = f"{node.name} ({index})"
        names.add(node.name)
    # ONNX Runtime 1.22's `quantize_dynamic` transposes a weight, and then trips over a note of its old shape.
    for weight in model.graph.initializers.values():
        if not weight.is_graph_output():
            weight.shape = weight.type = None
            weight.metadata_props.clear()
    is_large = sum(each.const_value.nbytes for each in model.graph.initializers.values()) > _MAX_INNER_BYTES
    weights = f"{path.name}.{uuid.uuid4().hex[:_TAG_LENGTH]}.data" if is_large else None
    ir.save(model, path, format="protobuf", external_data=weights)
