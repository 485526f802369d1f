"""A checkpoint's model on the meta device, built from its config by installed code alone."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vitops._internals.transformers import model_from_config
from vitops.cli.describe.configs import require
from vitops.cli.errors import UsageError
from vitops.cli.output import quieten_libraries

# Any other choice of attention or of experts may be the name of a kernel on the hub, which transformers would fetch.
_LOCAL_IMPLEMENTATIONS = ("eager", "sdpa")


def build_without_weights(name: str, config: dict[str, Any]) -> nn.Module:
    is_timm = "architecture" in config and config.get("model_type", "timm_wrapper") == "timm_wrapper"
    require("timm" if is_timm else "transformers", name)
    try:
        return (_from_timm if is_timm else _from_transformers)(name, config).eval()
    except UsageError:
        raise
    except Exception as error:  # Each config and model class has errors of its own.
        cause = " ".join(f"{type(error).__name__}: {error}".split()[:40])
        raise UsageError(f"cannot build the model {name} from its config.json: {cause}") from error


def _from_timm(name: str, config: dict[str, Any]) -> nn.Module:
    import timm

    architecture = config["architecture"]
    # `create_model` would also take the address of another checkpoint.
    if ":" in architecture or not timm.is_model(architecture):
        raise UsageError(f"the model {name} is a {architecture!r}, which timm {timm.__version__} does not have")
    # These would have it load weights.
    options = {
        key: value
        for key, value in (config.get("model_args") or {}).items()
        if not key.startswith(("pretrained", "checkpoint"))
    }
    with torch.device("meta"):
        return timm.create_model(architecture, **options)


def _from_transformers(name: str, saved: dict[str, Any]) -> nn.Module:
    import transformers

    quieten_libraries()
    model_type, classes = saved.get("model_type"), saved.get("architectures") or []
    is_known = model_type in transformers.CONFIG_MAPPING
    kind: Any = getattr(transformers, classes[0], None) if is_known and classes else None
    has_class = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if saved.get("auto_map") and not has_class:
        raise UsageError(
            f"the model {name} needs code of its own, which this never runs: load it, and call vitops.describe(model)"
        )
    if model_type is None:
        raise UsageError(f"the config.json of {name} has no model_type, so it is not one of transformers' or timm's")
    if not is_known:
        raise UsageError(f"the model {name} is a {model_type!r}, which transformers {transformers.__version__} lacks")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_without_remote_code(saved)))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        if has_class:
            return model_from_config.get().__func__(kind, config)
        return transformers.AutoModel.from_config(config, trust_remote_code=False)


def _without_remote_code(value: Any) -> Any:
    """The configs of a model's parts can name code too, and are built with no way to pass `trust_remote_code`."""
    if not isinstance(value, dict):
        return value
    return {
        key: _without_remote_code(each)
        for key, each in value.items()
        if key != "auto_map" and ("_implementation" not in key or each in _LOCAL_IMPLEMENTATIONS)
    }
