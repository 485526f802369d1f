"""Export programs that name every op, with their inputs and results, for later releases to open.

Run it on the oldest torch, whose files every later one reads: python -m tools.store_programs FOLDER
"""

import argparse
from pathlib import Path

import torch
import transformers
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel
from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig

import vitops

ops = torch.ops.vitops
Tensor = torch.Tensor


class AttentionAndRotary(torch.nn.Module):
    """Each op once with its defaults, which a program does not store, and once with every argument."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, offsets: Tensor) -> list[Tensor]:
        results: list[Tensor] = []
        options = 9, 0.3, True, [4, 0]
        for name, arguments, more in (
            ("varlen_attention", (q, k, v, offsets), ()),
            ("varlen_attention", (q, k, v, offsets, offsets + 0, *options), ()),
            ("rotary_attention", (q, k, v, cos, sin, offsets), ()),
            ("rotary_attention", (q, k, v, cos, sin, offsets, True, *options), (True,)),
        ):
            out, lse = getattr(ops, name)(*arguments)
            grad_lse = lse.sin() if len(arguments) > 6 else None
            results += [out, lse, *getattr(ops, f"{name}_backward")(out.cos(), grad_lse, out, lse, *arguments, *more)]
        for option in ((), (True,)):
            xs = (q, k) if option else (None, None)
            results += [ops.rotary(q, cos, sin, *option), *ops.rotary_backward(q.cos(), xs[0], cos, sin, *option)]
            results += ops.rotary_qk(q, k, cos, sin, *option)
            results += ops.rotary_qk_backward(q.cos(), k.cos(), *xs, cos, sin, *option)
        return results


def tower_program(tower: torch.nn.Module) -> tuple[torch.export.ExportedProgram, tuple[Tensor, ...]]:
    for parameter in tower.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return vitops.export(tower.eval()), (torch.randn(76, 24), torch.tensor([[1, 6, 10], [2, 2, 4]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    sizes = {"depth": 2, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 8}
    windowed = Qwen2_5_VLVisionConfig(**sizes, patch_size=2, window_size=8, fullatt_block_indexes=[1])
    resampled = Qwen3VLVisionConfig(**sizes, patch_size=2, num_position_embeddings=9, deepstack_visual_indexes=[0])
    angles = torch.randn(12, 4)
    inputs = *(torch.randn(12, heads, 8) for heads in (4, 2, 2)), angles.cos(), angles.sin(), torch.tensor([0, 3, 12])
    programs = {
        "ops": (torch.export.export(AttentionAndRotary(), inputs), inputs),
        "qwen2_5_vl": tower_program(Qwen2_5_VisionTransformerPretrainedModel(windowed)),
        "qwen3_vl": tower_program(transformers.Qwen3VLVisionModel(resampled)),
    }
    for name, (program, inputs) in programs.items():
        for node in program.graph.nodes:  # these hold the author's paths, and are most of a file's size
            node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / f"{name}.pt2")
        with torch.no_grad():
            torch.save((inputs, program.module()(*inputs)), folder / f"{name}.values")


if __name__ == "__main__":
    main()
