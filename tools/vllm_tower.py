"""vLLM's own Qwen2.5-VL tower on the CPU, with random weights and no engine around it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

# For vLLM to see before it is imported: the CPU, and no network beyond loopback.
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


@contextmanager
def configured(**compilation: Any) -> Iterator[Any]:
    """The config that vLLM's layers read as they are built. The keywords are `CompilationConfig`'s."""
    from vllm.config import CompilationConfig, DeviceConfig, VllmConfig, set_current_vllm_config

    settings = CompilationConfig(**{"mode": 0} | compilation)
    config = VllmConfig(device_config=DeviceConfig("cpu"), compilation_config=settings)
    with set_current_vllm_config(config):
        yield config


@contextmanager
def world_of_one() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=folder)
        from vllm import distributed

        with configured():
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, backend="gloo")
            distributed.initialize_model_parallel(1, 1)
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@contextmanager
def plugin_on() -> Iterator[None]:
    """Load vLLM's plugins as its engine does, with ours on. Only the layers built in this block get it."""
    from vllm import envs, plugins
    from vllm.model_executor.custom_op import op_registry_oot

    with (
        patch.dict(os.environ, VITOPS_VLLM="1"),
        patch.dict(op_registry_oot),
        patch.dict(envs.environment_variables),
        patch.object(plugins, "plugins_loaded", False),
    ):
        plugins.load_general_plugins()
        yield


def random_tower(dtype: torch.dtype, **sizes: int) -> torch.nn.Module:
    """One layer of window attention, then one of full attention. The weights are the same on every call."""
    from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig
    from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VisionTransformer
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_default_torch_dtype(dtype):
        tower = Qwen2_5_VisionTransformer(Qwen2_5_VLVisionConfig(depth=2, fullatt_block_indexes=[1], **sizes))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in tower.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() > 1:
            parameter.data.copy_(values * parameter[0].numel() ** -0.5)
        else:
            parameter.data.copy_(values * 0.1 + name.endswith("weight"))
    for module in tower.modules():
        if hasattr(module, "quant_method"):
            module.quant_method.process_weights_after_loading(module)
    return tower.requires_grad_(False).eval()


def random_pixels(grids: list[list[int]]) -> torch.Tensor:
    patches = sum(frames * rows * columns for frames, rows, columns in grids)
    return torch.randn(patches, 3 * 2 * 14 * 14, generator=torch.Generator().manual_seed(1))
