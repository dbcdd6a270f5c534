"""Paged attention, put in place of a `transformers` model's own. It refuses whatever it does not implement."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..kernels import ops
from ..protocol.errors import UsageError
from .older import adapted

_NAME = "orchestrator_paged"
_WIDEST_HEAD = 256
_HARMLESS = {
    "dropout",
    "position_ids",
    "use_cache",
    "sliding_window",
    "cache_position",
    "position_embeddings",
    "logits_to_keep",
}
"""Options that are settled elsewhere. The window is read from the mask, which is what eager attention obeys."""


def unsupported(feature: str) -> UsageError:
    return UsageError(f"This model cannot generate here: our paged attention does not implement {feature}.")


def check_widths(keys: int, values: int) -> None:
    if keys > _WIDEST_HEAD:
        raise unsupported(f"heads wider than {_WIDEST_HEAD}")
    if values != keys:
        raise unsupported("values of another width than the keys")


@dataclass(frozen=True)
class Attending:
    """How one layer attends."""

    heads: int
    kv_heads: int
    width: int
    dtype: torch.dtype
    scale: float
    window: int
    softcap: float


@dataclass
class PagedStep:
    """The tokens of one forward pass, from any number of sequences. Layers take their caches in calling order."""

    positions: Tensor
    sequences: Tensor
    page_table: Tensor
    tiles: Tensor | None
    caches: list[Tensor] | None
    """None while the model's layers are being discovered."""
    context: int
    kernel: Callable[..., Tensor] = ops.attention
    layer: int = 0
    seen: list[Attending] = field(default_factory=list)

    def attend(
        self,
        how: Attending,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
        eps: float = 0.0,
    ) -> Tensor:
        self.seen[self.layer : self.layer + 1] = [how]
        cache = self.page_table if self.caches is None else self.caches[self.layer]
        self.layer += 1
        where = (self.positions, self.sequences, self.page_table, self.tiles)
        return self.kernel(q, k, v, cache, *where, how.scale, how.window, how.softcap, cos, sin, q_norm, k_norm, eps)


_step: PagedStep | None = None


def current_step() -> PagedStep:
    assert _step is not None, "paged attention runs only within `paged`"
    return _step


@contextmanager
def attention_of(model: Any, name: str) -> Iterator[None]:
    config = model.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before


@contextmanager
def paged(model: Any, step: PagedStep) -> Iterator[None]:
    from transformers import AttentionInterface, AttentionMaskInterface  # A rank with a plain module never needs them.

    global _step
    AttentionInterface.register(_NAME, attention_function)
    AttentionMaskInterface.register(_NAME, _mask)
    before, _step = _step, step
    try:
        with attention_of(model, _NAME), adapted(model, _attend_for_older, step.positions):
            yield
    finally:
        _step = before


@dataclass(frozen=True)
class _Causal:
    """Stands in for a mask. A model that tries to compute with it fails, as it should."""

    window: int


def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Causal | None:
    step, window = current_step(), local_size or 0

    def is_causal(length: int) -> bool:
        near = torch.tensor([0, 1, 2, 3, window - 1, window, window + 1, 2 * window + 1, length - 1])
        query, key = torch.meshgrid(*[near.clamp(0, length - 1)] * 2, indexing="ij")
        expected = (key <= query) & (query - key < (window or length))
        return torch.equal(mask_function(torch.tensor(0), torch.tensor(0), query, key).expand_as(expected), expected)

    if step.caches is None:
        try:
            causal = is_causal(step.context)
        except IndexError:  # It looks each token up, to see whether it is part of an image.
            causal = is_causal(len(step.positions))
        if not causal:
            return None
    return _Causal(window)


def attention_function(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Causal) or is_causal is False:
        raise unsupported("its mask, which is neither causal nor a sliding window")
    for name, option in options.items():
        if name not in _HARMLESS and option is not None and option is not False:
            raise unsupported(f"the option {name!r}")
    check_widths(width := query.shape[-1], value.shape[-1])
    same_length = query.shape[2] == key.shape[2] == len(current_step().positions)
    if not same_length or not query.dtype == key.dtype == value.dtype:
        raise unsupported("keys of another type or length than the queries")
    scale = width**-0.5 if scaling is None else float(scaling)
    how = Attending(query.shape[1], key.shape[1], width, query.dtype, scale, attention_mask.window, float(softcap or 0))
    q, k, v = ((x if x.stride(-1) == 1 else x.contiguous())[0].transpose(0, 1) for x in (query, key, value))
    return current_step().attend(how, q, k, v)[None], None


def _attend_for_older(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
    return attention_function(None, query, key, value, _Causal(window), scale)[0]
