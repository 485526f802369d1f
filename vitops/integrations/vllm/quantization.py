"""The name `vitops_int8`. Every vLLM process imports this, so it loads the rest only if that name was chosen."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "vitops_int8"


@register_quantization_config(NAME)
class TowersInInt8(QuantizationConfig):
    has_met_a_tower = False

    def __new__(cls) -> "TowersInInt8":
        """A worker unpickles its config, which skips `__init__`."""
        from vitops.integrations.vllm import int8

        int8.install()
        return super().__new__(cls)  # type: ignore[no-any-return]

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TowersInInt8":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vitops.integrations.vllm import int8

        return int8.float_method(self, layer)
