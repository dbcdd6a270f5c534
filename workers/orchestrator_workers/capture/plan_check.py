"""Checks that sharding leaves a model's results as they were, one block at a time."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..parallel.group import Group
from ..parallel.shard import Shard
from ..patching import override
from ..protocol import tree
from ..protocol.errors import UsageError
from .verification import Judge, distance


def _kind(block: nn.Module) -> Hashable:
    """Layers of one class can still differ in their settings. Sizes are left out: they differ between ranks."""
    return type(block), *((name, value) for name, value in vars(block).items() if isinstance(value, (bool, str)))


def check_plan(shard: Shard, group: Group, run: Callable[[], Any], restore: Callable[[], None]) -> None:
    """`run` is the step; the blocks that it calls are each run again, sharded and whole, on the inputs that it gave."""
    blocks = {name: shard.model.get_submodule(name) for name in shard.layout.blocks}
    if not shard.layout.by_user:  # A stock plan treats like layers alike, and gathering them all is slow.
        blocks = dict({_kind(block): (name, block) for name, block in blocks.items()}.values())
    calls: dict[str, Any] = {}
    with ExitStack() as hooks:
        for name, block in blocks.items():

            def remember(_: nn.Module, args: Any, kwargs: Any, name: str = name) -> None:
                calls.setdefault(name, tree.map_tensors(Tensor.clone, (args, kwargs)))

            hooks.callback(block.register_forward_pre_hook(remember, with_kwargs=True).remove)
        if blocks:
            group.attempt(run)
    restore()

    def results(name: str, whole: bool) -> list[Tensor]:
        try:
            with shard.whole(name) if whole else ExitStack(), ExitStack() as stack:
                for module in shard.model.modules():  # Dropout would draw other masks for other widths.
                    stack.enter_context(override(module, "training", False))
                if name not in calls:  # The model itself, entered through another method than `forward`.
                    return [result.clone() for result in tree.flatten(run())[1]]
                args, kwargs = tree.map_tensors(Tensor.clone, calls[name])
                return [result.clone() for result in tree.flatten(blocks[name].forward(*args, **kwargs))[1]]
        finally:
            restore()

    for name in blocks:
        if name and name not in calls:
            continue
        sharded, whole = (group.attempt(partial(results, name, whole)) for whole in (False, True))
        if sharded is None or whole is None:  # A model that is written for its shard cannot run whole.
            continue
        # Attention weights, and the like, come out split by head. The first result is the one that flows on.
        pairs = [
            pair
            for index, pair in enumerate(zip(sharded, whole, strict=False))
            if not index or pair[0].shape == pair[1].shape
        ]
        error = distance(*zip(*pairs, strict=True)) if pairs else 0
        if not Judge(group).accepts(error, whole, partial(results, name, True)):
            error = -group.least(-error)  # This rank's own may be none.
            raise UsageError(
                f"The tp plan changes the result of {name or 'the model'} (error {error:.2g}). Between a colwise layer "
                "and its rowwise layer, the model may only work on each feature, or each head, by itself."
            )
