"""A checkpoint's config.json, from a folder or from the hub."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vitops.cli.errors import UsageError, first_line

_FILE = "config.json"


def read_config(name: str) -> dict[str, Any]:
    file = _find(name)
    try:
        # transformers and timm read it this way, so a file that fails here would not load either.
        text = file.read_text("utf-8")
        if text.startswith("\N{BYTE ORDER MARK}"):
            raise ValueError("it starts with a byte order mark, which no loader takes: save it as UTF-8 with no BOM")
        config = json.loads(text)
    except UnicodeError as error:
        raise UsageError(f"cannot read {file}: it is not UTF-8, which is all that loaders take") from error
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {file}: {getattr(error, 'strerror', None) or first_line(error)}") from error
    if not isinstance(config, dict):
        raise UsageError(f"cannot read {file}: it holds no JSON object")
    return config


def require(package: str, name: str) -> None:
    if find_spec(package) is None:
        raise UsageError(f"the model {name} needs {package}, which is not installed: pip install {package}")


def _find(name: str) -> Path:
    if os.path.isdir(name):
        return Path(name, _FILE)
    if os.path.isfile(name):
        raise UsageError(f"{name} is a file: give the folder that holds the model's {_FILE}")
    require("huggingface_hub", name)
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.hf_hub_download(name, _FILE))
    except errors.HFValidationError as error:
        raise UsageError(f"there is no folder {name}, and that is not a name that the hub allows") from error
    except errors.GatedRepoError as error:
        raise UsageError(f"the model {name} is gated: ask for access on the hub, and run `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        raise UsageError(f"there is no folder {name}, and the hub shows no model of that name") from error
    except Exception as error:  # Each release of the hub's client has an HTTP library with errors of its own.
        raise UsageError(f"there is no folder {name}, and the hub gave no {_FILE}: {first_line(error)}") from error
