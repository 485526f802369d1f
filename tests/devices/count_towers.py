"""Run by test_never_more_work.py in a process of its own. It prints one line of JSON for each case that it is given.

Stock reads its offsets, which torch's own fake tensors lack. So the tensors are on a simulated device that passes for
each real one in turn.
"""

import copy
import json
import sys
from dataclasses import asdict, replace

import pytest
import torch
from accelerate import hooks
from torch.nn.functional import scaled_dot_product_attention as sdpa

import vitops
from tests.flash.pretend_gpu import PretendGpu
from tests.support import simulated_device
from tests.support.towers import blocks_of, loss_of, make_inputs, make_tower, run
from tests.support.work import Counting, Work, as_kernels
from vitops.kernels import devices, reference
from vitops.kernels.choice import registry

_library = torch.library.Library("simulated", "DEF")
_aten = torch.library.Library("aten", "IMPL")


def fuse_sdpa():
    """Public SDPA is one kernel that writes lse and no scores, forward and backward: the best that stock could get."""
    arguments = "Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, bool grouped"
    _library.define(f"sdpa({arguments}) -> (Tensor, Tensor)")
    _library.define(f"sdpa_backward(Tensor grad, {arguments}) -> (Tensor, Tensor, Tensor)")

    def forward(q, k, v, mask, causal, scale, grouped):
        return sdpa(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped), torch.empty(q.shape[:3])

    def backward(grad, *given):
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in given[:3]]
            return torch.autograd.grad(forward(*inputs, *given[3:])[0], inputs, grad)

    def public(q, k, v, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
        return torch.ops.simulated.sdpa(q, k, v, mask, causal, scale, enable_gqa)[0]

    _library.impl("sdpa", forward, "CPU")
    _library.impl("sdpa_backward", backward, "CPU")
    torch.library.register_autograd(
        "simulated::sdpa",
        lambda ctx, grad, _: (*torch.ops.simulated.sdpa_backward(grad, *ctx.given), *[None] * 4),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "given", inputs) or ctx.set_materialize_grads(False),
        lib=_library,
    )
    _aten.impl("scaled_dot_product_attention", public, "AutogradPrivateUse1")


def become(architecture, monkeypatch, aten):
    triton, gpu = registry.find("triton"), PretendGpu(monkeypatch, aten)
    monkeypatch.setattr(devices, "architecture", lambda device: "cpu" if device.type == "cpu" else architecture)
    gpu.install("aten")
    gpu.add_cudnn()

    def rotary_attention(call):
        tables = call.cos[None], call.sin[None], call.interleaved, False
        q, k = reference.rotary(reference.RotaryCall((call.q[None], call.k[None]), *tables))
        return reference.attention(replace(call, q=q[0], k=k[0]))

    kernels = {
        "attention": as_kernels(reference.attention, 2),
        "rotary_attention": as_kernels(rotary_attention, 2),
        "attention_backward": as_kernels(reference.attention_backward, 3),
        "rotary": as_kernels(reference.rotary, 1),
    }
    checks = {"declines": lambda call: devices.why_not_a_recent_gpu(call.device), "unavailable": None, "defers": None}
    registry.add(replace(triton, takes_unbatched=False, **kernels, **checks))


def measure(tower, inputs, device):
    """The work of each part of a training step, and all that the step gives."""
    parts = {name: Work() for name in ("in blocks", "around blocks", "backward")}

    def call(block, *args, **kwargs):  # A hook would be an observer.
        counting.work = parts["in blocks"]
        out = torch.nn.Module.__call__(block, *args, **kwargs)
        counting.work = parts["around blocks"]
        return out

    with pytest.MonkeyPatch.context() as patch, Counting(device, parts["around blocks"]) as counting:
        patch.setattr(type(blocks_of(tower)[0]), "__call__", call, raising=False)
        outputs = run(tower, inputs)
        counting.work = Work()
        loss = loss_of(outputs)
        counting.work = parts["backward"]
        loss.backward()
    results = [outputs[0], *(each.grad for each in tower.parameters() if each.grad is not None)]
    return {name: asdict(work) for name, work in parts.items()}, [x.detach().cpu().float().flatten() for x in results]


def compare(architecture, dtype, family, grid, has_device_map):
    device = torch.device("cpu") if architecture == "cpu" else simulated_device.DEVICE
    stock = make_tower(family).to(getattr(torch, dtype))
    inputs = [x.to(device) for x in make_inputs(stock, grid)]
    towers = vitops.patch(copy.deepcopy(stock).to(device)), stock.to(device)
    for tower in towers if has_device_map else ():
        hooks.attach_execution_device_hook(tower, device)
    (ours, found), (stocks, right) = (measure(tower, inputs, device) for tower in towers)
    pairs = (found[0], right[0]), (torch.cat(found[1:]), torch.cat(right[1:]))
    return {"ours": ours, "stock": stocks, "errors": [float((a - b).norm() / b.norm()) for a, b in pairs]}


fuse_sdpa()
for case in json.loads(sys.argv[1]):
    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("aten", "IMPL") as aten:
        if case[0] != "cpu":
            become(case[0], patch, aten)
        registry.forget_choices()
        print(json.dumps(compare(*case)))
    simulated_device.memory.clear()
