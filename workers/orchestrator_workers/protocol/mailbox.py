"""Anonymous shared memory through which a caller's own thread gives an idle replica one call, and takes its result.

The memory holds a letter and then the reply. Each is a label, which describes the tensors, and then the tensors. A byte
in a pipe says that one is ready, and also orders the memory.
"""

import mmap
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

HALF_BYTES = 64 << 20
"""For a letter, and for a reply. Only what is touched takes memory."""

LETTER, REPLY = 0, HALF_BYTES
DONE, ASK = b"d", b"a"
"""A rank's byte: the reply is there, or the rank's answer must be collected through its socket."""

MOST_LABELS = 4096
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64


def forms_of(tensors: Sequence[Tensor]) -> tuple[tuple[torch.dtype, torch.Size], ...]:
    return tuple([(tensor.dtype, tensor.shape) for tensor in tensors])


class Memory:
    def __init__(self, descriptor: int) -> None:
        self._map = mmap.mmap(descriptor, 2 * HALF_BYTES)
        with torch.inference_mode(False):
            self._bytes = torch.frombuffer(self._map, dtype=torch.uint8)

    def label(self, half: int) -> bytes:
        start = half + _LENGTH.size
        return self._map[start : start + _LENGTH.unpack_from(self._map, half)[0]]

    def set_label(self, half: int, label: bytes) -> None:
        self._map[half : half + _LENGTH.size + len(label)] = _LENGTH.pack(len(label)) + label

    def tensors(self, half: int, label: bytes, forms: Any) -> list[Tensor] | None:
        """Where the tensors lie after this label, or None if they do not fit."""
        views, end = [], half + _LENGTH.size + len(label)
        for dtype, shape in forms:
            start = end + -end % _ALIGNMENT
            end = start + torch.Size(shape).numel() * dtype.itemsize
            if end > half + HALF_BYTES:
                return None
            with torch.inference_mode(False):
                views.append(self._bytes[start:end].view(dtype).view(shape))
        return views if end <= half + HALF_BYTES else None
