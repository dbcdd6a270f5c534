"""The outcome of a call on a rank, with what it did to its arguments, which the caller must see too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import compat
from .protocol import tree


class Outcome(NamedTuple):
    result: Any
    miss: str | None = None
    """Why the rank did not replay the call after all."""
    written: dict[int, Tensor] | None = None
    """New values of the arguments' tensors, by their place among them."""
    rearranged: tuple[tree.Spec, list[int | Tensor]] | None = None
    """The arguments' new structure, if it changed. A number stands for the tensor that had that place before."""
    generators: tuple[Tensor, ...] = ()
    """The new states of the random generators among the arguments."""

    def apply_to(self, arguments: Any) -> None:
        """Do to the caller's arguments what the step did to the rank's copy."""
        if not self.written and not self.rearranged and not self.generators:
            return
        structure, tensors = tree.flatten(arguments)
        for generator, state in zip(_generators(structure), self.generators, strict=False):
            generator.set_state(state)
        for index, value in (self.written or {}).items():
            target = (
                tensors[index].detach() if tensors[index].shape == value.shape else tensors[index].resize_(value.shape)
            )
            target.copy_(value)
        if self.rearranged:
            spec, parts = self.rearranged
            device = next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
            now = [tensors[part] if isinstance(part, int) else part.to(device) for part in parts]
            tree.assign(arguments, tree.unflatten(spec, now))


def watch_arguments(arguments: Any, by_value: bool) -> Callable[[], tuple[Any, Any, Any]]:
    """Call the result after the step, for the last fields of its `Outcome`.

    A write through `.data` or NumPy leaves a tensor's version as it was, so it only shows `by_value`.
    """
    spec, tensors = tree.flatten(arguments)
    versions = list(map(compat.version, tensors))
    copies = [tensor.clone() for tensor in tensors] if by_value else []

    def is_written(index: int, tensor: Tensor) -> bool:
        return compat.version(tensor) != versions[index] or (by_value and not torch.equal(tensor, copies[index]))

    def changes() -> tuple[Any, Any, Any]:
        written = {index: tensor for index, tensor in enumerate(tensors) if is_written(index, tensor)}
        states = tuple(generator.get_state() for generator in _generators(spec))
        new_spec, now = tree.flatten(arguments)
        if (new_spec == spec or tree.opaque_type(spec)) and list(map(id, now)) == list(map(id, tensors)):
            return written, None, states
        places = {id(tensor): index for index, tensor in enumerate(tensors)}
        return written, (new_spec, [places.get(id(tensor), tensor) for tensor in now]), states

    return changes


def _generators(spec: tree.Spec) -> list[torch.Generator]:
    return [value for value in tree.opaque_values(spec) if isinstance(value, torch.Generator)]
