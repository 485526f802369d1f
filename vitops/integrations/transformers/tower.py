"""A patched tower's forward: the class's own, handed the bookkeeping that it would do with `.tolist()`."""

from typing import Any

import torch
from torch import Tensor

from vitops.integrations.transformers.families import Family
from vitops.integrations.transformers.padding import with_dummy_image, without_dummy_image

# A tower that is given no max_seqlen may read one from the device. Our attention never looks at it.
_UNUSED_MAX_SEQLEN = 0


class OutputHooks:
    """transformers installs a tower's output hooks at first use, under a lock that cannot be traced."""

    def __init__(self, tower: Any) -> None:
        self._tower = tower

    def install(self) -> None:
        from transformers.utils.output_capturing import maybe_install_capturing_hooks

        maybe_install_capturing_hooks(self._tower)

    # Dynamo runs such a method rather than trace it. It is the mark that `assume_constant_result` sets,
    # but calling that would import Dynamo along with vitops.
    install._dynamo_marked_constant = True  # type: ignore[attr-defined]


def forward(
    tower: Any, family: Family, parameters: tuple[str, ...], hooks: OutputHooks, /, *args: Any, **kwargs: Any
) -> Any:
    """`parameters` names the stock forward's positional parameters, of which the first takes the pixels."""
    # Not `zip`: Dynamo in torch 2.9 takes `strict=False` for true.
    arguments = {name: args[index] for index, name in enumerate(parameters[: len(args)])} | kwargs
    if len(arguments) != len(args) + len(kwargs) or parameters[0] not in arguments or "grid_thw" not in arguments:
        raise TypeError(f"the tower takes {', '.join(parameters)}, each once, and needs the pixels and grid_thw")
    if arguments.get("output_attentions", tower.config.output_attentions):
        raise NotImplementedError("output_attentions is not supported: a patched tower never forms attention weights")
    if torch.compiler.is_dynamo_compiling() and _wants_hidden_states(tower, arguments):
        hooks.install()

    pixels, grid_thw = arguments.pop(parameters[0]), arguments.pop("grid_thw")
    if not isinstance(grid_thw, Tensor):
        raise TypeError(f"grid_thw must be a tensor of shape [images, 3], got {type(grid_thw).__name__}")
    patches, merge_size = pixels.shape[family.patch_dim], tower.config.spatial_merge_size
    # Stock code cannot reshape zero patches, and a compiled block would compile again for one. A count
    # that is not whole merged tokens is an error, which a trace must live through for the grid op to report.
    padded = torch.compiler.is_exporting() or patches < 2 or patches % merge_size**2 != 0
    if padded:
        pixels, grid_thw = with_dummy_image(pixels, grid_thw, family.patch_dim, merge_size)
        patches = pixels.shape[family.patch_dim]
    for name, value in _bookkeeping(tower, family, grid_thw, patches, pixels.device).items():
        if padded or arguments.get(name) is None:  # the caller may have worked it out already
            arguments[name] = value
    outputs = type(tower).forward(tower, pixels, grid_thw=grid_thw, **arguments)
    return without_dummy_image(outputs, patches, merge_size) if padded else outputs


def _wants_hidden_states(tower: Any, arguments: dict[str, Any]) -> bool:
    wanted = arguments.get("output_hidden_states", tower.config.output_hidden_states)
    return wanted is not None and wanted is not False


def _bookkeeping(tower: Any, family: Family, grid_thw: Tensor, patches: int, device: torch.device) -> dict[str, Any]:
    """What the stock forward takes as keywords in place of reading the grid."""
    ops, merge_size = torch.ops.vitops, tower.config.spatial_merge_size
    order = 1 if family.raster else merge_size
    # Other vendors' kernels want lengths on the host. One copy of the grid saves them a copy in every layer.
    offsets_device = device if device.type in ("cuda", "meta") else torch.device("cpu")
    if offsets_device.type == "cpu":
        grid_thw = grid_thw.cpu()
    positions = ops.grid_positions(grid_thw, patches, order)
    tensors = {
        "position_ids": positions if family.clips else positions[:, 1:],
        "cu_seqlens": ops.grid_cu_seqlens(grid_thw, patches, merge_size, not family.clips),
    }
    hints = {"max_seqlen": _UNUSED_MAX_SEQLEN}
    if family.windows:
        window_size = tower.window_size // merge_size // tower.patch_size
        tensors["window_index"], tensors["cu_window_seqlens"] = ops.grid_windows(
            grid_thw, patches, merge_size, window_size
        )
        hints["max_window_seqlen"] = _UNUSED_MAX_SEQLEN
    if family.position_table is not None:
        table = getattr(tower, family.position_table) if family.position_table else tower
        tensors["interp_indices"], tensors["interp_weights"] = ops.grid_interpolation(
            grid_thw,
            patches,
            order,
            table.num_grid_per_side,
            table.interpolation_mode,
            table.interpolation_align_corners,
        )
    return {name: x.to(offsets_device if name.startswith("cu_") else device) for name, x in tensors.items()} | hints
