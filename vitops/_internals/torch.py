"""torch's private names."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from vitops._internals.private import MissingNameError, Private, closure_of

# The dispatcher. `torch.library.register_autograd` gives zeros under forward-mode AD, and fails under `torch.func`.
_AUTOGRAD = {
    "keys_below": "torch._C:_after_autograd_keyset",
    "below": "torch._C:_AutoDispatchBelowAutograd",
    # One that may run inside the dispatcher, below `torch.func`'s transforms.
    "function": "torch.autograd.function:_SingleLevelFunction",
    "allow_function": "torch._functorch.utils:enable_single_level_autograd_function",
    "set_forward_mode": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "_level": "torch.autograd.forward_ad:_current_level",
}
all_op_names = Private("torch._C:_dispatch_get_all_op_names", "only the ops that vitops itself defines are listed")


def autograd() -> Any:
    """What an autograd kernel is made of."""
    cost = "the ops of vitops do not work under torch.func"
    found = {name: Private(path, cost).get() for name, path in _AUTOGRAD.items()}
    return SimpleNamespace(**found, in_forward_mode=in_forward_mode)


def base_of(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or else `x`."""
    base = getattr(x, "_base", None)
    return x if base is None else base


def allow_writes_to_view(x: Tensor) -> None:
    """Autograd refuses a write to one of several views that an op has returned, such as `unbind`'s."""
    views = Private("torch._C:_autograd", "rotary cannot overwrite a result of unbind").get()
    views._set_creation_meta(x, views.CreationMeta.DEFAULT)


def sparing_sibling_views(x: Tensor) -> AbstractContextManager[Any]:
    """A write to `x` in here leaves the other views of its memory usable, since autograd does not count it.

    It does count if an op may have saved `x` for its gradient, so that the op raises.
    """
    uncounted = Private("torch.autograd:_unsafe_preserve_version_counter", "rotary cannot overwrite a result of unbind")
    return nullcontext() if x._use_count() > 1 else uncounted(x)  # type: ignore[attr-defined]


def in_forward_mode() -> bool:
    return bool(getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0)


def wrapper_tensor(kind: Any, shape: tuple[int, ...], dtype: torch.dtype, inner: Tensor, why_no_memory: str) -> Any:
    """A tensor with no memory of its own. Code that asks for that gets an error, and would otherwise crash."""
    wrapper = kind._make_wrapper_subclass(kind, shape, dtype=dtype, device=inner.device)
    forbid_reads = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)  # from torch 2.14 on
    if forbid_reads and type(inner) is Tensor and not inner.is_meta:
        forbid_reads(wrapper.untyped_storage()._cdata, why_no_memory)
    return wrapper


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments to which an op writes."""
    return [
        args[index] if index < len(args) else kwargs.get(each.name)
        for index, each in enumerate(op._schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]


# Kernels. A user may have put a function of their own in the place of this one's public name.
SDPA: Any = getattr(torch._C._nn, "scaled_dot_product_attention", torch.nn.functional.scaled_dot_product_attention)
_NO_FUSED_SDPA = "the sdpa backend is slower on a CPU"
cpu_attention = Private("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu", _NO_FUSED_SDPA)
cpu_attention_backward = Private("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward", _NO_FUSED_SDPA)
_NO_EFFICIENT = "the sdpa backend is slower on an NVIDIA GPU"
efficient_attention = Private("torch:ops.aten._scaled_dot_product_efficient_attention", _NO_EFFICIENT)
efficient_attention_backward = Private("torch:ops.aten._scaled_dot_product_efficient_attention_backward", _NO_EFFICIENT)
flash_attention = Private("torch:ops.aten._flash_attention_forward", "its flash kernel is out of reach")
flash_attention_backward = Private("torch:ops.aten._flash_attention_backward", "its flash kernel is out of reach")
cudnn_attention = Private("torch:ops.aten._scaled_dot_product_cudnn_attention", "cuDNN is out of reach")
sdpa_choice = Private("torch:_fused_sdp_choice", "cuDNN is out of reach")
extension_file = Private("torch._C:__file__", "its OpenMP runtime cannot be found")
may_use_amx = Private("torch.cpu:_init_amx", "vitops takes it that PyTorch does not use AMX")
_NO_WIDENING = "half-precision products stay as they are on every processor"
has_bfloat16_products = Private("torch:ops.mkldnn._is_mkldnn_bf16_supported", _NO_WIDENING)
has_float16_products = Private("torch:ops.mkldnn._is_mkldnn_fp16_supported", _NO_WIDENING)
_NO_INT8 = "torchao's int8 layers run as it has them"
int8_product = Private("torch:ops.aten._int_mm", _NO_INT8)
materialise = Private("torch._inductor.inductor_prims:force_stride_order", _NO_INT8)
assertion_op = Private("torch:ops.aten._assert_async.msg", "a program cannot be saved as ONNX")
cast_op = Private("torch:ops.aten._to_copy.default", "ONNX files and int8 weights cannot be made")
_assert_async = Private("torch:_assert_async", "a check on a GPU waits for it, and cannot be traced")


def assert_on_device(condition: Tensor, message: str) -> None:
    """This does not wait for the device, and can be traced."""
    if hasattr(torch, "_assert_async"):
        torch._assert_async(condition, message)
    elif not _assert_async.or_else(bool)(condition):
        raise RuntimeError(message)


def clear_cublas_workspaces() -> None:
    """Only a build for GPUs has this name and the next."""
    Private("torch._C:_cuda_clearCublasWorkspaces", "a CUDA graph cannot own its cuBLAS workspace")()


def stop_allocating_from(pool: Any, device: int) -> None:
    Private("torch._C:_cuda_endAllocateToPool", "a capture that failed keeps its memory")(device, pool)


# Tracing and compiling.
is_fake = Private("torch._subclasses.fake_tensor:is_fake", "a patched tower does not run on fake tensors")
without_compiling = Private("torch._dynamo:run", "compiled blocks take longer to start, and run one at a time")
find_backend = Private("torch._dynamo:lookup_backend", "blocks keep SDPA under any backend but Inductor")
saved_tensor_hooks = Private(
    "torch._C._autograd:_top_saved_tensors_default_hooks", "a checkpoint may fail if its block ran uncompiled"
)
dynamo_config = Private("torch._dynamo:config.recompile_limit", "blocks run uncompiled past torch's limit of graphs")
_DEFAULT_RECOMPILE_LIMIT = 8
dispatch_mode_count = Private("torch._C:_len_torch_dispatch_stack", "a compiled block may raise under a dispatch mode")
in_func_transform = Private(
    "torch._C:_are_functorch_transforms_active", "a block that once ran under torch.func stays uncompiled"
)
is_tracing = Private("torch._C:_is_tracing", "small calls take longer")
is_profiled = Private("torch._C._autograd:_profiler_enabled", "small calls take longer")
function_modes = Private("torch.overrides:_get_current_function_mode_stack", "a function mode may miss calls of SDPA")
without_function_modes = Private("torch._C:DisableTorchFunction", "linear layers in attention take longer to start")
_NO_BACKEND = "the vitops backend of torch.compile cannot be used"
inductor = Private("torch._inductor.compile_fx:compile_fx", _NO_BACKEND)
inductor_config = Private("torch._inductor.config", _NO_BACKEND)
mode_options = Private("torch._inductor:list_mode_options", _NO_BACKEND)
graph_pass = Private("torch._inductor.custom_graph_pass:CustomGraphPass", "graphs go without our Inductor pass")
list_options = Private("torch._inductor:list_options", "the first compiled call takes longer")
CACHE_KEYS = "unsafe_marked_cacheable_functions"
inductor_cache_keys = Private(
    f"torch._inductor.config:{CACHE_KEYS}", "the cache of plain torch.compile does not notice a new vitops"
)
_early_backward = Private(
    "torch._functorch.config:force_non_lazy_backward_lowering", "a block whose backward pass cannot be compiled raises"
)
_size_oblivious = Private(
    "torch.fx.experimental._config:backed_size_oblivious", "a program cannot be exported for every size"
)


def dynamo_settings() -> Callable[..., AbstractContextManager[Any]]:
    """A function that gives the context for compiling a block, from a limit of graphs and settings of Dynamo's."""
    if dynamo_config.or_else(None) is None:
        return lambda limit, **settings: nullcontext()
    config, dict_tags = torch._dynamo.config, "use_recursive_dict_tags_for_guards"
    # Guards that trust dict tags miss a module's new class.
    off = {dict_tags: False} if hasattr(config, dict_tags) else {}

    def context(limit: int, **settings: Any) -> Any:
        is_users_limit = config.recompile_limit != _DEFAULT_RECOMPILE_LIMIT
        return config.patch(settings | off | ({} if is_users_limit else {"recompile_limit": limit}))

    return context


def compiling_the_backward_pass_too() -> AbstractContextManager[Any]:
    """AOTAutograd would otherwise put it off, or hide its failure, until `.backward()`."""
    if _early_backward.why_missing():  # as in torch 2.9
        return nullcontext()
    return functorch_config.get().patch(force_non_lazy_backward_lowering=True)  # type: ignore[no-any-return]


assume = torch._check  # This raises if its condition is false, and lets a trace count on it otherwise.


def users_stack(error: Exception) -> list[Any]:
    """The frames of the code that Dynamo was tracing when it failed."""
    return list(getattr(error, "real_stack", None) or ())


def guard_identity(value: object) -> None:
    """Makes a graph that is being traced invalid once another object stands where `value` was read from."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_install_identity_guard)


def _install_identity_guard(frame: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard

    if source := frame.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker().source:
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def is_called_by_inductor() -> bool:
    """For an op's kernel: whether the op's caller is Inductor, or code that it has made for a graph or a package."""
    frame: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    while frame:
        home = frame.f_globals.get("__name__") or ""
        # The op's own `__call__`, a function mode or the interpreter of a graph may stand between.
        if not home.startswith(("torch._ops", "torch.fx.")) and frame.f_code.co_name != "__torch_function__":
            return home.startswith(("torch._inductor.", "torch.export.pt2_archive."))
        frame = frame.f_back
    return False


def passes_in_turn(first: Any, second: Any) -> Any:
    """One value for an Inductor option that holds a pass. `first` is what the option held, and may be None."""
    if first is None:
        return second
    if as_tuple := getattr(torch._inductor.custom_graph_pass, "get_custom_graph_passes", None):
        return [*as_tuple(first), second]
    return lambda graph: (first(graph), second(graph))  # Older releases take no list.


def is_marked_for_partitioner(node: torch.fx.Node) -> bool:
    return "recompute" in node.meta


def mark_for_recomputing(node: torch.fx.Node) -> None:
    """This is how a checkpoint marks its nodes. A release that ignores the mark only keeps more memory."""
    node.meta.update(recompute=torch.utils.checkpoint.CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=0)


def is_from_compiling(error: BaseException) -> bool:
    """Dynamo wraps most of what goes wrong while it compiles, and lets the rest through as it is."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals.get("__name__") != "torch._dynamo.convert_frame":
        trace = trace.tb_next
    return trace is not None or any(each.__module__ == "torch._dynamo.exc" for each in type(error).__mro__)


def without_assuming_sizes_above_one() -> AbstractContextManager[Any]:
    _size_oblivious.get()
    return torch.fx.experimental._config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined, no-any-return]


# Modules.
FORWARD_HOOKS = "_forward_hooks"
_NO_HOOKS = "hooks cannot be seen"


def hooks_of(*modules: nn.Module) -> list[Callable[..., Any]]:
    try:
        return [
            hook
            for each in modules
            if each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or each._backward_pre_hooks
            for kind in (each._forward_hooks, each._forward_pre_hooks, each._backward_hooks, each._backward_pre_hooks)
            for hook in kind.values()
        ]
    except AttributeError as error:
        raise MissingNameError("torch", f"Module.{error.name}", _NO_HOOKS) from error


def has_global_hooks() -> bool:
    try:
        return bool(torch.nn.modules.module._has_any_global_hook())
    except AttributeError as error:
        raise MissingNameError("torch", "torch.nn.modules.module._has_any_global_hook", _NO_HOOKS) from error


def modules_inside(module: nn.Module) -> list[nn.Module]:
    """The descendants of a module. This is several times as fast as `modules()`, which also names them."""
    try:
        found, parents = [module], set()
        for each in found:  # The list grows as we go.
            if each is not None and each._modules and each not in parents:
                parents.add(each)
                found += each._modules.values()  # type: ignore[arg-type]
    except AttributeError:
        found = list(module.modules())
    return [each for each in found if each is not None and each is not module]


def shadowed_names(block: nn.Module) -> str:
    """Each child, weight or method that an attribute of the same name hides, in the block or a module inside it."""
    found = ""
    for index, module in enumerate([block, *modules_inside(block)]):
        attributes, kind = dict.keys(module.__dict__), cast(Any, type(module))
        for names in (module._modules, module._parameters, module._buffers, _methods_of(kind)):
            if names and not attributes.isdisjoint(names):
                found += f"{index}{sorted(attributes & set(names))}"
    return found


@lru_cache(maxsize=1024)
def _methods_of(kind: type) -> tuple[str, ...]:
    return tuple(name for name in set(dir(kind)) - set(dir(nn.Module)) if callable(getattr(kind, name, None)))


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Under accelerate's `init_empty_weights`, every public way to set one sends it to the meta device."""
    return module._parameters


def inside_checkpoint_wrapper(module: nn.Module) -> nn.Module:
    # `getattr` with a default is slow on a module that lacks the name.
    children, name = vars(module).get("_modules", ()), "_checkpoint_wrapped_module"
    return children[name] if name in children else module  # type: ignore[no-any-return]  # noqa: SIM401


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether FSDP stores the module's own weights. The module that FSDP was applied to may be any above it."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def checkpoint_of(pack_hook: Any) -> tuple[Any, bool]:
    """The object that a checkpoint's forward pass and its recomputation share, and whether this is the second."""
    if getattr(pack_hook, "__module__", None) != "torch.utils.checkpoint":
        return None, False
    cells = closure_of(inspect.unwrap(pack_hook))
    return (cells["target_frame_ref"](), True) if "target_frame_ref" in cells else (cells.get("frame"), False)


# The checks and the commands.
_NO_OPCHECK = "vitops.testing.opcheck cannot run"
fake_mode = Private("torch._subclasses:FakeTensorMode", _NO_OPCHECK)
dispatch_mode = Private("torch.utils._python_dispatch:TorchDispatchMode", _NO_OPCHECK)
pytree = Private("torch.utils._pytree", "opcheck, export_onnx and int8 weights cannot be used")
keep_gpu_busy = Private("torch.cuda:_sleep", "the GPU cannot be timed or its streams checked")
functorch_config = Private("torch._functorch.config", "the backward pass cannot be timed")
compile_error = Private("torch._dynamo.exc:TorchDynamoException", "the demo cannot explain a failed compile")
dynamo_counters = Private("torch._dynamo.utils:counters", "the demo cannot count graphs")
