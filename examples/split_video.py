"""Share one clip between ranks, and train on it. The tower is small, and its weights are random.

torchrun --standalone --nproc-per-node 2 examples/split_video.py
"""

import copy
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

import vitops


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))

    torch.manual_seed(0)  # Every rank must hold the same weights and the same input.
    sizes = {"hidden_size": 64, "intermediate_size": 128, "out_hidden_size": 64, "num_heads": 2}
    config = qwen.Qwen2_5_VLVisionConfig(depth=2, fullatt_block_indexes=[1], **sizes)
    stock = qwen.Qwen2_5_VisionTransformerPretrainedModel(config).to(device)
    grid_thw = torch.tensor([[12, 8, 10]], device=device)
    pixels = torch.randn(int(grid_thw.prod()), 1176).to(device)

    tower = vitops.split(copy.deepcopy(stock), max_patches=256, group=dist.group.WORLD)
    wrapped = DistributedDataParallel(tower)
    features = wrapped(pixels, grid_thw).pooler_output
    features.square().mean().backward()

    expected = stock(pixels, grid_thw).pooler_output
    expected.square().mean().backward()
    torch.testing.assert_close(features, expected)
    for ours, stocks in zip(tower.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, stocks.grad)
    print(f"rank {dist.get_rank()} has all {len(features)} tokens, and stock's gradients\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
