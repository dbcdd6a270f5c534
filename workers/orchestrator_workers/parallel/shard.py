"""Turns a whole model into one rank's shard, from outside: sliced parameters, and hooks that call the collectives."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..patching import override
from ..protocol.errors import UsageError
from .collectives import all_gather, all_reduce
from .plan import GATHERED, REDUCED, SPLIT_INPUT, Cut, Layout


def take(whole: Tensor, cut: Cut) -> Tensor:
    if cut.zero:
        return torch.zeros_like(whole)
    parts = [whole.narrow(cut.dim, start, stop - start) for start, stop in cut.spans] or [whole]
    return parts[0] if len(parts) == 1 else torch.cat(parts, cut.dim)


class Shard:
    def __init__(self, model: nn.Module, layout: Layout, tp_rank: int) -> None:
        self.model, self.layout, self.tp_rank = model, layout, tp_rank
        self.shapes = {name: tensor.shape for name, tensor in self.tensors().items()}
        """Of the whole model."""
        self._whole_sizes = {key: getattr(model.get_submodule(key[0]), key[1]) for key in layout.attributes}
        self._hooks_on = True
        first: dict[int, str] = {}
        self._first_name = {name: first.setdefault(id(tensor), name) for name, tensor in self.tensors().items()}
        """Tied tensors have several names."""

    def tensors(self) -> dict[str, Tensor]:
        named = (self.model.named_parameters(remove_duplicate=False), self.model.named_buffers(remove_duplicate=False))
        return {**dict(named[0]), **dict(named[1])}

    def cut(self, name: str) -> Cut:
        return self.layout.cuts[name][self.tp_rank] if name in self.layout.cuts else Cut()

    def slice(self, read: Callable[[str, Tensor], Tensor], place: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Replace each parameter that is cut, or still on the meta device, by `place(slice of read(...), old)`."""
        made: dict[tuple[int, Cut], Tensor] = {}
        for name, old in self.tensors().items():
            key = (id(old), cut := self.cut(name))
            if cut == Cut() and not old.is_meta:
                continue
            if key not in made:
                own = place(take(read(self._first_name[name], old), cut), old)
                made[key] = nn.Parameter(own, requires_grad=False) if isinstance(old, nn.Parameter) else own
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, made[key])
        for (owner, attribute), sizes in self.layout.attributes.items():
            setattr(self.model.get_submodule(owner), attribute, sizes[self.tp_rank])
        for name, style in self.layout.styles.items():
            if name not in self.shapes:
                self._hook(name, style)

    def update(self, weights: Mapping[str, Tensor], dry_run: bool) -> None:
        """Copy this rank's slices of whole tensors into the memory that graphs already point to."""
        own, given = self.tensors(), dict[str, Tensor]()
        for name, whole in weights.items():
            if name not in self.shapes:
                raise UsageError(f"The update holds {name!r}, which the model does not have.")
            if (
                whole.shape != self.shapes[name]
                or whole.is_floating_point() != own.get(name, whole).is_floating_point()
            ):
                expected = f"{own.get(name, whole).dtype}{list(self.shapes[name])}"
                raise UsageError(f"The update's {name!r} is {whole.dtype}{list(whole.shape)}, not {expected}.")
            if dry_run and take(whole, self.cut(name)).isnan().any():
                raise UsageError(f"The update's {name!r} holds NaN.")
            if name not in own or own[name].shape != take(whole, self.cut(name)).shape:
                raise UsageError(
                    f"The model has replaced or resized {name!r} since the start, so it cannot be updated."
                )
            first = self._first_name[name]
            if given.setdefault(first, whole).data_ptr() != whole.data_ptr() and not torch.equal(given[first], whole):
                raise UsageError(f"The update gives {name!r} and {first!r} different values, but they are tied.")
        for name, first in self._first_name.items():
            if first in given and not dry_run:
                # An expanded tensor has one element behind each such axis, and refuses to be written whole.
                once = tuple(slice(None if stride else 1) for stride in own[name].stride())
                own[name].data[once].copy_(take(given[first], self.cut(name))[once])

    @contextmanager
    def whole(self, block: str) -> Iterator[None]:
        """Within this, one block is unsharded again, from slices gathered over the ranks."""
        prefix = f"{block}." if block else ""
        with ExitStack() as undo:
            for name, own in self.tensors().items():
                if name in self.layout.cuts and name.startswith(prefix):
                    owner, _, attribute = name.rpartition(".")
                    gathered = nn.Parameter(self._gather(name, own), requires_grad=False)
                    undo.enter_context(override(self.model.get_submodule(owner), attribute, gathered))
            for (owner, attribute), size in self._whole_sizes.items():
                if f"{owner}.".startswith(prefix):
                    undo.enter_context(override(self.model.get_submodule(owner), attribute, size))
            undo.enter_context(override(self, "_hooks_on", False))
            yield

    def _gather(self, name: str, own: Tensor) -> Tensor:
        cuts = self.layout.cuts[name]
        if not cuts[0].spans:
            return all_gather(own)[0]
        whole, dim = own.new_empty(self.shapes[name]), cuts[0].dim
        for cut, part in zip(cuts, _gather_uneven(own.movedim(dim, -1), _widths(cuts)), strict=True):
            places = torch.cat([torch.arange(*span, device=own.device) for span in cut.spans])
            whole.movedim(dim, -1)[..., places] = part
        return whole

    def _hook(self, name: str, style: str) -> None:
        module = self.model.get_submodule(name)
        cuts = self.layout.cuts.get(f"{name}.weight", [])

        def while_sharded(hook: Callable[..., Any]) -> Callable[..., Any]:
            return lambda _, *seen: hook(*seen) if self._hooks_on else None

        # The user's own hooks must see whole tensors, so ours run last on the way in and first on the way out.
        after = partial(module.register_forward_hook, prepend=True)
        if isinstance(module, nn.Embedding) and style in REDUCED:
            module.padding_idx = None
            look_up = partial(_look_up, module.forward, cuts[self.tp_rank].spans[0], self.shapes[f"{name}.weight"][0])
            whole = module.forward
            module.forward = lambda ids: look_up(ids) if self._hooks_on else whole(ids)  # type: ignore[method-assign, assignment]
        elif style in SPLIT_INPUT:
            start, stop = cuts[self.tp_rank].spans[0]
            module.register_forward_pre_hook(while_sharded(lambda args: (args[0][..., start:stop], *args[1:])))
        if style in REDUCED:
            after(while_sharded(lambda args, out: all_reduce(out)))
        elif style in GATHERED or isinstance(module, nn.Embedding):
            widths = _widths(cuts)
            after(while_sharded(lambda args, out: torch.cat(_gather_uneven(out, widths), -1)))


def _widths(cuts: list[Cut]) -> list[int]:
    return [sum(stop - start for start, stop in cut.spans) for cut in cuts]


def _gather_uneven(own: Tensor, widths: list[int]) -> list[Tensor]:
    short = max(widths) - own.shape[-1]
    gathered = all_gather(F.pad(own, (0, short)) if short else own)
    return [gathered[rank, ..., :width] for rank, width in enumerate(widths)]


def _look_up(forward: Callable[[Tensor], Tensor], span: tuple[int, int], vocabulary: int, ids: Tensor) -> Tensor:
    """Rows for the ids that this rank holds, and zeros for the others. An id that no rank holds still fails."""
    start, stop = span
    elsewhere = ((ids >= 0) & (ids < start)) | ((ids >= stop) & (ids < vocabulary))
    return forward((ids - start).masked_fill(elsewhere, 0)).masked_fill(elsewhere[..., None], 0)
