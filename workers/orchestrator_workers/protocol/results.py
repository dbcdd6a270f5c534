"""The outcome of a call on a rank, with what it did to its arguments, which the caller must see too."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .. import compat
from . import tree


class Outcome(NamedTuple):
    result: Any
    miss: str | None = None
    """Why the rank did not replay the call after all."""
    written: dict[int, Tensor] | None = None
    """New values of the arguments' tensors, by their place among them."""
    rearranged: tuple[tree.Spec, list[int | Tensor]] | None = None
    """The arguments' new structure, if it changed. A number stands for the tensor that had that place before."""

    def apply_to(self, arguments: Any) -> None:
        """Do to the caller's arguments what the step did to the rank's copy."""
        if not self.written and not self.rearranged:
            return
        tensors = tree.flatten(arguments)[1]
        for index, value in (self.written or {}).items():
            target = (
                tensors[index].detach() if tensors[index].shape == value.shape else tensors[index].resize_(value.shape)
            )
            target.copy_(value)
        if self.rearranged:
            spec, parts = self.rearranged
            tree.assign(arguments, tree.unflatten(spec, [tensors[p] if isinstance(p, int) else p for p in parts]))


def watch_arguments(arguments: Any) -> Callable[[], tuple[Any, Any]]:
    """Call the result after the step, for the last two fields of its `Outcome`."""
    spec, tensors = tree.flatten(arguments)
    versions = list(map(compat.version, tensors))

    def changes() -> tuple[Any, Any]:
        written = {i: tensor for i, tensor in enumerate(tensors) if compat.version(tensor) != versions[i]}
        new_spec, now = tree.flatten(arguments)
        if (new_spec == spec or tree.opaque_type(spec)) and list(map(id, now)) == list(map(id, tensors)):
            return written, None
        places = {id(tensor): index for index, tensor in enumerate(tensors)}
        return written, (new_spec, [places.get(id(tensor), tensor) for tensor in now])

    return changes
