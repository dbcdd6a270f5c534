"""What a trial run may change, saved so that it can be put back."""

import random
from collections.abc import Iterable
from typing import Any

import numpy
import torch
from torch import Tensor, UntypedStorage, nn

from .attributes import Attributes, has_address


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def host_random_state() -> tuple[Any, ...]:
    _, keys, *rest = numpy.random.get_state()
    return random.getstate(), keys.tobytes(), *rest  # type: ignore[attr-defined]


class Checkpoint:
    """Attributes, random generators and tensors.

    Buffers are saved up front, because some operators and all custom kernels write without declaring it. Parameters
    and tensors from elsewhere are saved when a recording sees the first write to them.
    """

    def __init__(self, root: Any, device: torch.device, written: Iterable[UntypedStorage] = ()) -> None:
        self.attributes = Attributes(root)
        self._saved: dict[UntypedStorage, Tensor] = {}
        self._generators: dict[torch.Generator, Tensor] = {}
        self._host = random.getstate(), numpy.random.get_state()
        self.keep_generator(torch.default_generator)
        if device.type == "cuda":
            torch.cuda.init()
            self.keep_generator(torch.cuda.default_generators[device.index])
        for storage in written:
            self.keep(storage)
        for tensor in self.attributes.tensors:
            if not isinstance(tensor, nn.Parameter) and has_address(tensor):
                self.keep(tensor.untyped_storage())

    def keep(self, storage: UntypedStorage) -> None:
        if storage not in self._saved and storage.device.type != "meta":
            self._saved[storage] = as_bytes(storage).clone()

    def keep_generator(self, generator: torch.Generator) -> None:
        self._generators.setdefault(generator, generator.get_state())

    def written(self) -> list[UntypedStorage]:
        return [storage for storage, saved in self._saved.items() if not torch.equal(as_bytes(storage), saved)]

    def restore_tensors(self) -> None:
        for storage, saved in self._saved.items():
            as_bytes(storage)[: len(saved)].copy_(saved)
        # In reverse, because one generator may have been seen again later through another Python object.
        for generator, state in reversed(self._generators.items()):
            generator.set_state(state)
        random.setstate(self._host[0])
        numpy.random.set_state(self._host[1])

    def restore(self) -> None:
        self.attributes.restore()
        self.restore_tensors()
