"""int8 checkpoints, through transformers' `save_pretrained` and its registry of quantizers.

A layer is one int8 tensor under its usual name. The tensors keep the model's own names and layout, with no conversion.
Each file's header holds every tensor's CRC-32, and the config holds the format and what `quantize` measured.
"""

import inspect
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, wraps
from itertools import product
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from vitops._internals import transformers as internals
from vitops._internals.torch import own_parameters
from vitops.integrations.int8_weight import FORMAT, Int8Weight, check_format, is_int8, shape_as_rows

_METHOD, _CHECKSUMS = "vitops", "vitops_checksums"
# transformers skips a quantizer that it does not know, and with `ignore_mismatched_sizes` would fill the int8 layers
# with noise. It does refuse an attention function that it does not know, and prints the name.
_NEEDS_VITOPS = "this checkpoint has int8 weights: import vitops first, and load it with from_pretrained"


class Int8Config(QuantizationConfigMixin):
    def __init__(self, format: object = None, float_layers: Sequence[str] = (), errors: Any = None, **_: Any) -> None:
        """`float_layers` are those that a budget kept in float, and `errors` what was measured, by each part's path."""
        check_format(format)
        self.quant_method, self.format, self.float_layers, self.errors = _METHOD, format, float_layers, errors or {}


class Int8Quantizer(HfQuantizer):
    requires_calibration = True  # It does not round. `vitops.quantize` makes an int8 model.
    is_trainable = True
    state: dict[str, Any]  # what is being saved

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, str]]:
        names = self.state.keys() - internals.keys_left_out_of_checkpoints(model)
        plain = {name: x for name in sorted(names) if type(x := self.state[name]) is Tensor and not x.is_meta}
        return self.state, {_CHECKSUMS: json.dumps({name: _checksum(x) for name, x in plain.items()})}

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("int8 weights cannot be offloaded: give device_map room for the whole model")

    def update_attn_implementation(self, config: Any) -> Any:
        for each in _configs(config):
            vars(each).pop("attn_implementation", None)
            if internals.attention_implementation(each) == _NEEDS_VITOPS:
                setattr(each, internals.IMPLEMENTATION, {"": None})
        return config

    update_tp_plan = update_attn_implementation  # transformers 5.17 calls this one alone.

    def update_weight_conversions(self, conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        return _renamings_among(conversions)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any, **_: Any) -> None:
        renamings, keys = _renamings_among(internals.weight_conversions(model)), model.state_dict()
        self._dtypes: dict[nn.Linear, torch.dtype] = {}
        for saved, shape in _int8_tensors(checkpoint_files or ()).items():
            # A later transformers may have renamed it, and another class may add or drop a prefix, or the layer.
            names = [internals.rename_key(saved, x, [], model.base_model_prefix, keys)[0] for x in (renamings, [])]
            name = next((each for each in names if each in keys and keys[each].is_floating_point()), None)
            if name is None:
                continue
            layer = model.get_submodule(name.rpartition(".")[0])
            if not isinstance(layer, nn.Linear) or shape != shape_as_rows(layer):
                raise ValueError(f"{saved} of this int8 checkpoint does not fit {layer}, which its config asks for")
            plan = internals.dtype_plan(model, layer.weight.dtype)
            self._dtypes[layer] = next((plan[each] for each in plan if re.search(each, name)), layer.weight.dtype)
            own_parameters(layer)["weight"] = nn.Parameter(torch.empty(shape, dtype=torch.int8, device="meta"), False)
            model.all_tied_weights_keys.pop(name, None)
        self._shapes = {name: x.shape for name, x in model.named_parameters()}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        from vitops.integrations.int8 import quantizing

        self.validate_environment(device_map=getattr(model, "hf_device_map", None))
        for name, x in model.named_parameters():  # Beside a quantizer, transformers 5.17 checks no shape.
            if x.shape != self._shapes.get(name, x.shape):
                raise ValueError(
                    f"{name} of this int8 checkpoint does not fit its config: load it, and then resize that"
                )
        for layer, dtype in self._dtypes.items():
            quantizing.set_weight(layer, Int8Weight.of_rows(layer.weight.detach(), layer.in_features, dtype))
        modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
        for path, measured in self.quantization_config.errors.items():
            for name in modules.keys() & {path, prefix + path, path.removeprefix(prefix)}:
                vars(modules[name])[quantizing.MEASURED] = measured
        if self._dtypes:
            quantizing.follow_state_dicts(model)
        # From here on it is the model that `quantize` gave, which transformers casts and trains as any other.
        self.remove_quantization_config(model)
        for config in (*_configs(model.config), *(vars(each).get("config") for each in modules.values())):
            for name in ("_is_quantized", "quantization_config"):
                getattr(config, "__dict__", {}).pop(name, None)


def _configs(config: Any) -> Iterator[Any]:
    """It and those that it holds. A class such as `CLIPVisionModel` reads only its own."""
    yield config
    for name in config.sub_configs:
        if hasattr(inner := getattr(config, name, None), "sub_configs"):
            yield from _configs(inner)


def _renamings_among(conversions: list[Any]) -> list[Any]:
    return [each for each in conversions if isinstance(each, internals.renaming.get())]


def _checksum(x: Tensor) -> int:
    return zlib.crc32(x.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)


def _int8_tensors(files: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Their shapes, once every tensor has been checked."""
    shapes, found, expected = dict[str, tuple[int, ...]](), set(), dict[str, int]()
    for path in files:
        with safe_open(path, "pt") as file:
            expected |= json.loads((file.metadata() or {}).get(_CHECKSUMS, "{}"))
            for name in file.keys():  # noqa: SIM118
                x = file.get_tensor(name)
                if (name in expected or x.dtype == torch.int8) and _checksum(x) != expected.get(name):
                    raise ValueError(f"{path} is damaged: {name} does not have the checksum that it was saved with")
                found.add(expected.get(name))
                shapes |= {name: tuple(x.shape)} if x.dtype == torch.int8 else {}
    # Tied tensors are saved once, so they are known by their checksums.
    if missing := [name for name, checksum in expected.items() if checksum not in found]:
        raise ValueError(f"this int8 checkpoint is damaged: its files lack {missing[0]}")
    return shapes


def _config_of(model: nn.Module) -> Int8Config:
    from vitops.integrations.int8.candidates import find_parts
    from vitops.integrations.int8.quantizing import MEASURED

    paths = {module: path for path, module in model.named_modules()}
    measured = [each for each in find_parts(model) if MEASURED in vars(each.module)]
    kept = [paths[x.module] for each in measured for x in each.layers if not x.why_float and not is_int8(x.module)]
    return Int8Config(FORMAT, kept, {paths[each.module]: vars(each.module)[MEASURED] for each in measured})


def _saving_int8(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A quantizer that stayed on the model would not do: `quantize` may have been given only its tower."""

    @wraps(stock)
    def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if internals.saves_only_adapters(model) or not any(map(is_int8, model.modules())):
            return stock(model, *args, **kwargs)
        configs, call = list(_configs(model.config)), inspect.signature(stock).bind(model, *args, **kwargs)
        if any(getattr(each, "quantization_config", None) for each in configs):
            raise ValueError(
                "a checkpoint names one quantizer, and this model has another: call vitops.dequantize first"
            )
        quantizer, state = Int8Quantizer(_config_of(model)), call.arguments.get("state_dict") or model.state_dict()
        quantizer.state = {name: x.as_rows() if isinstance(x, Int8Weight) else x for name, x in state.items()}
        marks = {"quantization_config": quantizer.quantization_config.to_dict(), "attn_implementation": _NEEDS_VITOPS}
        call.arguments["save_original_format"] = False
        try:
            model.hf_quantizer = quantizer
            for each in configs:
                vars(each).update(marks)
            return stock(*call.args, **call.kwargs)
        finally:
            for each, name in [(model, "hf_quantizer"), *product(configs, marks)]:
                vars(each).pop(name, None)

    return save_pretrained


@cache
def register(base: Any) -> None:
    register_quantization_config(_METHOD)(Int8Config)
    register_quantizer(_METHOD)(Int8Quantizer)
    base.save_pretrained = _saving_int8(base.save_pretrained)
