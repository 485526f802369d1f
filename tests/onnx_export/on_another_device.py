"""Export from a device that is not the CPU. The arguments are the device, a family, a folder and the CPU's file."""

import os
import sys
from pathlib import Path

import torch

import vitops
from tests.support.runtimes import onnx_runtime, stock_outputs
from tests.support.towers import assert_near, make_inputs, make_tower

device, name, folder, from_cpu = sys.argv[1:]
if device == "npu":
    import torch_npu  # noqa: F401 (it makes the device)
os.chdir(folder)
stock = make_tower(name).cpu()
inputs = make_inputs(stock)
expected = stock_outputs(stock, inputs)


def tensors_of(model):
    return [(id(each), each.device.type) for each in (*model.parameters(), *model.buffers())]


tower = make_tower(name).to(device)
before = tensors_of(tower)
vitops.export_onnx(tower, "tower.onnx")
assert tensors_of(tower) == before
assert Path("tower.onnx").read_bytes() == Path(from_cpu).read_bytes()

if name in ("idefics3", "inkling2"):  # The first makes a range on its device, and the second copies from the host.
    program = vitops.export(tower)
    before = tensors_of(program), program.graph_module.code, list(program.constants)
    vitops.export_onnx(program, "program.onnx")
    assert (tensors_of(program), program.graph_module.code, list(program.constants)) == before
    assert {each.device.type for each in (*program.parameters(), *program.example_inputs[0])} == {device}
    assert_near(onnx_runtime("program.onnx")(*inputs), expected, 1e-4)

if name == "idefics3":
    zero = torch.zeros(1).to(device)
    tower.post_layernorm.register_forward_hook(lambda module, args, out: out + zero)
    vitops.export_onnx(tower, "hooked.onnx")
    assert_near(onnx_runtime("hooked.onnx")(*inputs), expected, 1e-4)
print("passed")
