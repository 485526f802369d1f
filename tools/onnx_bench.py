"""Time the file of `vitops.export_onnx` beside stock PyTorch, and show how it grows with a video's length.

Qwen2.5-VL-3B's widths with random weights, in float32 on one thread. Outputs are checked against stock first.
"""

import argparse
import tempfile
from functools import partial
from importlib.util import find_spec

import torch

import vitops
from vitops.cli import towers
from vitops.cli.bench.peers import onnxruntime, openvino
from vitops.cli.bench.race import Race, relative_error

CPU = torch.device("cpu")


def in_onnx_runtime(path, inputs):
    session = onnxruntime.start(path)
    feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: [torch.from_numpy(x) for x in session.run(None, feeds)]


def in_openvino(path, inputs):
    request = openvino.start(path, torch.float32)
    return lambda: [torch.from_numpy(x) for x in request.infer([x.numpy() for x in inputs]).values()]


def race(title, depth, grids, folder):
    tower, path = towers.random_tower(depth, torch.float32, CPU), f"{folder}/{depth}.onnx"
    vitops.export_onnx(tower, path)
    vitops.unpatch(tower)
    for grid in grids:
        inputs = towers.random_inputs(tower, [grid])

        def stock(inputs=inputs):
            return list(tower(*inputs).values())

        expected = stock()
        contenders = {
            "stock": {"": lambda stock=stock: stock},
            "onnxruntime": {"": partial(in_onnx_runtime, path, inputs)},
        }
        if find_spec("openvino"):
            contenders["openvino"] = {"": partial(in_openvino, path, inputs)}
        entries = Race(CPU, lambda found, right=expected: max(map(relative_error, found, right)), 1e-4, 3, 30).run(
            contenders
        )
        print(f"{title}, {depth} layers, grid {grid}")
        for entry in entries:
            print(f"  {entry.name:12} {entry.seconds:6.2f} s, error {entry.error:.1e} {entry.note}")


@torch.no_grad()
def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        race("a page", 8, [(1, 58, 44)], folder)
        race("a video", 2, [(1, 18, 22), (10, 18, 22)], folder)


if __name__ == "__main__":
    main()
