"""Triton's repaired interpreter, without the time that it spends on building the same types again."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from vitops.kernels.triton import interpreter as state
from vitops.testing._triton_interpreter import repaired

_numpy_types, _block_types, _tensor_fields = {}, {}, {}


@contextmanager
def interpreting():
    with repaired(), ExitStack() as stack:
        if state.is_repaired:
            for owner, name, replacement in _remembering():
                stack.enter_context(patch.object(owner, name, replacement))
        yield


def _remembering():
    """Triton's own code makes, and so checks, each type the first time. A type's name spells all of it."""
    from triton.language import block_type, tensor
    from triton.runtime import interpreter

    get_numpy_type, init_block_type, init_tensor = interpreter._get_np_dtype, block_type.__init__, tensor.__init__

    def numpy_type(dtype):
        if dtype.name not in _numpy_types:
            _numpy_types[dtype.name] = get_numpy_type(dtype)
        return _numpy_types[dtype.name]

    def block_type_init(self, element_ty, shape):
        sizes = [getattr(size, "value", size) for size in shape]
        key = element_ty.name, type(shape), *sizes, *map(type, sizes)
        if key in _block_types:
            self.__dict__ = _block_types[key]
        else:
            init_block_type(self, element_ty, shape)
            _block_types[key] = vars(self)

    def tensor_init(self, handle, type):
        if type.name in _tensor_fields:
            self.__dict__ = {**_tensor_fields[type.name], "handle": handle}
        else:
            init_tensor(self, handle, type)
            _tensor_fields[type.name] = {**vars(self), "handle": None}

    yield interpreter, "_get_np_dtype", numpy_type
    yield block_type, "__init__", block_type_init
    yield tensor, "__init__", tensor_init
