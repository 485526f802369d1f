"""A stand-in for the loaded library that sends each call, with its memory, to server.cpp."""

import ctypes
import shlex
import subprocess
from array import array
from functools import partial

import torch

_THREADS_FIELD = 2


class RemoteLibrary:
    widest_isa = isa = parallel = 0
    amx_dtypes = vnni_isas = frozenset()

    def __init__(self, command, monkeypatch):
        self.server = subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        for entry, name in enumerate(["forward", "backward", "rotary", "round", "cached"]):
            setattr(self, name, partial(self._call, entry))
        self._storages = {}  # by each address that was asked for since the last call
        data_ptr = torch.Tensor.data_ptr

        def recording_data_ptr(tensor):
            self._storages[data_ptr(tensor)] = tensor.untyped_storage()
            return data_ptr(tensor)

        monkeypatch.setattr(torch.Tensor, "data_ptr", recording_data_ptr)

    def _call(self, entry, packed):
        fields = array("q", packed)
        fields[_THREADS_FIELD] = 1
        sizes, pointers = {}, []
        for index, value in enumerate(fields):
            if value and value in self._storages:
                start = self._storages[value].data_ptr()
                sizes[start] = self._storages[value].nbytes()
                pointers += [index, 1 + list(sizes).index(start), value - start]
        blocks = [fields.tobytes(), *(ctypes.string_at(start, size) for start, size in sizes.items())]
        self._send(entry, len(blocks))
        for block in blocks:
            self._send(len(block))
            self.server.stdin.write(block)
        self._send(len(pointers) // 3, *pointers)
        self.server.stdin.flush()

        status = array("q", self.server.stdout.read(8))[0]
        self.server.stdout.read(len(packed))
        for start, size in sizes.items():
            returned = self.server.stdout.read(size)
            assert len(returned) == size
            ctypes.memmove(start, returned, size)
        self._storages.clear()
        return status

    def _send(self, *numbers):
        self.server.stdin.write(array("q", numbers).tobytes())
