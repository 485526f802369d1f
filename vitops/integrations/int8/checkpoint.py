"""int8 checkpoints, through transformers' `save_pretrained` and its registry of quantizers.

A layer is one int8 tensor under its usual name, `[N, P + 4]`: each row's codes, and then the bytes of its float32
scale. No float layer has that shape. The tensors keep the model's own names and layout, with no conversion.
"""

import inspect
import re
import zlib
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from vitops._internals import transformers as internals
from vitops._internals.torch import own_parameters
from vitops.integrations.int8_weight import FORMAT, Int8Weight, check_format, is_int8
from vitops.meta.int8 import rotated_width

_METHOD, _SCALE_BYTES = "vitops", 4
# transformers skips a quantizer that it does not know, and with `ignore_mismatched_sizes` would fill the int8 layers
# with noise. It does refuse an attention function that it does not know, and prints the name.
_NEEDS_VITOPS = "import vitops first, since this checkpoint holds its int8 weights"


class Int8Config(QuantizationConfigMixin):
    def __init__(self, format: object = None, **fields: Any) -> None:
        check_format(format)
        self.quant_method, self.format = _METHOD, format
        try:
            self.int8_layers: list[str] = fields["int8_layers"]
            self.float_layers: list[str] = fields["float_layers"]  # those that a budget kept in float
            self.errors: dict[str, Any] = fields["errors"]  # what was measured, by each encoder's path
            self.checksums: dict[str, int] = fields["checksums"]  # each tensor's CRC-32
        except KeyError as error:
            raise ValueError(f"this int8 checkpoint is damaged: its quantization_config has no {error}") from None


class Int8Quantizer(HfQuantizer):
    requires_calibration = True  # It only loads. `vitops.quantize` makes an int8 model.
    is_trainable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("int8 weights cannot be offloaded: give device_map room for the whole model")

    def update_attn_implementation(self, config: Any) -> Any:
        if internals.attention_implementation(config) == _NEEDS_VITOPS:
            vars(config).pop("attn_implementation", None)
            setattr(config, internals.IMPLEMENTATION, {"": None})
        for name in config.sub_configs:
            if getattr(config, name, None) is not None:
                self.update_attn_implementation(getattr(config, name))
        return config

    update_tp_plan = update_attn_implementation  # transformers 5.17 calls this one alone.

    def update_weight_conversions(self, conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        return _renamings_among(conversions)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any, **_: Any) -> None:
        _check_files(checkpoint_files or (), self.quantization_config)
        renamings, keys = _renamings_among(internals.weight_conversions(model)), model.state_dict()
        self._dtypes: dict[nn.Linear, torch.dtype] = {}
        for path in self.quantization_config.int8_layers:
            # A later transformers may have renamed it, and another class may add or drop a prefix, or the layer.
            names = [
                internals.rename_key(f"{path}.weight", each, [], model.base_model_prefix, keys)[0]
                for each in (renamings, [])
            ]
            if name := next((each for each in names if each in keys), None):
                layer = model.get_submodule(name.removesuffix(".weight"))
                plan = internals.dtype_plan(model, layer.weight.dtype)
                self._dtypes[layer] = next((plan[each] for each in plan if re.search(each, name)), layer.weight.dtype)
                shape = layer.out_features, rotated_width(layer.in_features) + _SCALE_BYTES
                own_parameters(layer)["weight"] = nn.Parameter(
                    torch.empty(shape, dtype=torch.int8, device="meta"), False
                )
                model.all_tied_weights_keys.pop(name, None)
        self._shapes = {layer: layer.weight.shape for layer in self._dtypes}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        from vitops.integrations.int8 import quantizing

        self.validate_environment(device_map=getattr(model, "hf_device_map", None))
        for layer, dtype in self._dtypes.items():
            rows = layer.weight.detach()
            if (rows.dtype, rows.shape) != (torch.int8, self._shapes[layer]):
                raise ValueError(f"this int8 checkpoint does not fit its config: {layer} was given {list(rows.shape)}")
            codes, scales = rows[:, :-_SCALE_BYTES].clone(), rows[:, -_SCALE_BYTES:].clone().view(torch.float32)
            quantizing.set_weight(layer, Int8Weight.of(codes, scales.flatten(), layer.in_features, dtype))
        modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
        for path, measured in self.quantization_config.errors.items():
            for name in modules.keys() & {path, prefix + path, path.removeprefix(prefix)}:
                vars(modules[name])[quantizing.MEASURED] = measured
        quantizing.follow_state_dicts(model)
        # From here on it is the model that `quantize` gave, which transformers casts and trains as any other.
        self.remove_quantization_config(model)
        for module in modules.values():
            vars(getattr(module, "config", module)).pop("_is_quantized", None)


def _renamings_among(conversions: list[Any]) -> list[Any]:
    return [each for each in conversions if isinstance(each, internals.renaming.get())]


def _checksum(x: Tensor) -> int:
    return zlib.crc32(x.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)


def _check_files(files: Any, config: Int8Config) -> None:
    missing = {f"{path}.weight" for path in config.int8_layers}
    for path in files:
        with safe_open(path, "pt") as file:
            missing -= set(file.keys())
            for name in config.checksums.keys() & set(file.keys()):
                if _checksum(file.get_tensor(name)) != config.checksums[name]:
                    raise ValueError(f"{path} is damaged: {name} does not have the checksum that its config gives")
    if missing:
        raise ValueError(f"this int8 checkpoint is damaged: its files lack {min(missing)}")


def _as_rows(weight: Int8Weight) -> Tensor:
    return torch.cat([weight.codes, weight.scales[:, None].view(torch.int8)], dim=1)


def _kept_in_float(model: nn.Module) -> Iterator[str]:
    from vitops.integrations.int8.candidates import find_parts
    from vitops.integrations.int8.quantizing import MEASURED

    paths = {module: path for path, module in model.named_modules()}
    for part in (each for each in find_parts(model) if MEASURED in vars(each.module)):
        yield from (paths[each.module] for each in part.layers if not each.why_float and not is_int8(each.module))


def _saving_int8(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A quantizer on the model would not do: `quantize` may have been given only its tower."""

    @wraps(stock)
    def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if internals.saves_only_adapters(model) or not any(map(is_int8, model.modules())):
            return stock(model, *args, **kwargs)
        from vitops.integrations.int8.quantizing import MEASURED

        if getattr(model.config, "quantization_config", None):
            raise ValueError(
                "a checkpoint names one quantizer, and this model has another: call vitops.dequantize first"
            )
        call = inspect.signature(stock).bind(model, *args, **kwargs)
        state = call.arguments.get("state_dict") or model.state_dict()
        rows = {name: _as_rows(x) for name, x in state.items() if isinstance(x, Int8Weight)}
        call.arguments.update(state_dict=(state := state | rows), save_original_format=False)
        config = Int8Config(
            FORMAT,
            int8_layers=[name.removesuffix(".weight") for name in rows],
            float_layers=list(_kept_in_float(model)),
            errors={path: vars(each)[MEASURED] for path, each in model.named_modules() if MEASURED in vars(each)},
            checksums={name: _checksum(x) for name, x in state.items() if type(x) is Tensor and not x.is_meta},
        )
        marks = {"quantization_config": config, "attn_implementation": _NEEDS_VITOPS} if rows else {}
        try:
            vars(model.config).update(marks)
            return stock(*call.args, **call.kwargs)
        finally:
            for name in marks:
                vars(model.config).pop(name, None)

    return save_pretrained


@cache
def register(base: Any) -> None:
    register_quantization_config(_METHOD)(Int8Config)
    register_quantizer(_METHOD)(Int8Quantizer)
    base.save_pretrained = _saving_int8(base.save_pretrained)
