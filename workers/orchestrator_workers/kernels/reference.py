"""What each fused operator computes, in plain torch. The kernels are tested and verified against this."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PAGE = 32
"""Tokens in one page of the KV cache."""

TILE = 64
"""Most query rows in one tile of a prefill step."""

GATES: dict[str, Callable[..., Tensor]] = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise the last dimension in float32, then scale it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding that pairs each element with the one half a head away."""
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def linear(
    x: Tensor,
    weight: Tensor,
    packed: Tensor | None,
    bias: Tensor | None,
    norm: Tensor | None,
    eps: float,
    gate: str | None,
    residual: Tensor | None,
) -> Tensor:
    """Norm, projection, gate and residual, each but the projection optional.

    `x` and `residual` are contiguous, with one row a token. `weight` is [outputs, inputs], contiguous or the transpose
    of a contiguous tensor, and `packed` is what the device's `pack(weight, gated)` made of it. With a `gate`, the first
    half of the outputs goes through that activation and multiplies the second half.
    """
    y = F.linear(x if norm is None else rms_norm(x, norm, eps), weight, bias)
    if gate is not None:
        switch, value = y.chunk(2, -1)
        y = GATES[gate](switch) * value
    return y if residual is None else residual + y


class Sight(NamedTuple):
    """Every token is scored against every page in use, and a mask keeps what it may see.

    That is wasteful, but it is a fixed number of operators however many sequences there are.
    """

    real: Tensor
    own_pages: Tensor
    own_slots: Tensor
    pages: Tensor
    visible: Tensor
    """[real tokens, slots of `pages`]."""
    seen: Tensor
    """[slots, 1]: whether any token sees it."""


def sight_of(positions: Tensor, sequences: Tensor, page_table: Tensor, window: int) -> Sight | None:
    """None if all is padding."""
    real = (sequences >= 0).nonzero()[:, 0]
    if not len(real):
        return None
    at, tables = positions[real], page_table[sequences[real]].long()
    own_pages = tables.gather(1, at[:, None] // PAGE)[:, 0]
    tables = tables[:, : int(at.max()) // PAGE + 1]
    starts = torch.arange(tables.shape[1], device=at.device).expand_as(tables) * PAGE
    owners = sequences[real, None].expand_as(tables)
    owner, start, pages = torch.stack((owners, starts, tables))[:, starts <= at[:, None]].unique(dim=1)
    behind = at[:, None] - (start[:, None] + torch.arange(PAGE, device=at.device)).flatten()
    visible = (sequences[real, None] == owner.repeat_interleave(PAGE)) & (behind >= 0)
    if window:
        visible &= behind < window
    return Sight(real, own_pages, at % PAGE, pages, visible, visible.any(0)[:, None])


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    positions: Tensor,
    sequences: Tensor,
    page_table: Tensor,
    tiles: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
    cos: Tensor | None,
    sin: Tensor | None,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    sights: Callable[[Tensor, Tensor, Tensor, int], Sight | None] | None = None,
) -> Tensor:
    """Write each token's key and value into its page, then attend causally over its sequence.

    - `q` is [tokens, heads, width]; `k` and `v` are [tokens, KV heads, width]. Only the last stride is known to be 1.
      They are left unchanged. The result is contiguous and shaped like `q`.
    - `cache` is [2, pages, KV heads, PAGE, width], keys first. A slot that the sequence has not written may hold NaN.
    - `positions` and `sequences` are int64 [tokens]. A sequence is a row of the int32 `page_table`, and its tokens in
      one call are adjacent and in order. Sequence -1 is padding: it writes nothing and its result is zero.
    - `tiles` is None when no sequence has two tokens. Otherwise it is int64 [any, 2]: the first row and the count, at
      most TILE, of runs of one sequence's tokens. They cover every real token once; a count of 0 is an unused tile.
    - A token sees the last `window` positions, its own included. A `window` or `softcap` of 0 is none.
    - Queries and keys are first normalised over `width` by `q_norm` and `k_norm` (both or neither), then rotated by
      `cos` and `sin`, which are contiguous [tokens, width].
    - `sights` stands in for `sight_of`, so that the layers of one step can share its work. The kernels do not take it.
    """
    if q_norm is not None and k_norm is not None:
        q, k = rms_norm(q, q_norm, eps), rms_norm(k, k_norm, eps)
    if cos is not None and sin is not None:
        q, k = (rotate(x, cos[:, None], sin[:, None]) for x in (q, k))
    result, sight = q.new_zeros(q.shape), (sights or sight_of)(positions, sequences, page_table, window)
    if sight is None:
        return result
    cache[:, sight.own_pages, :, sight.own_slots] = torch.stack((k, v), 1)[sight.real]
    keys, values = cache[:, sight.pages].transpose(1, 2).flatten(2, 3).float().where(sight.seen, 0)
    queries = q[sight.real].float().unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("tkgd,ksd->kgts", queries, keys) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    weights = scores.where(sight.visible, -torch.inf).softmax(-1)
    result[sight.real] = torch.einsum("kgts,ksd->tkgd", weights, values).flatten(1, 2).to(q.dtype)
    return result


def dense_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Float32 [sequences, heads, tokens, width], with a last stride of 1 and an additive mask. Only the CPU has it."""
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def encoder_layer(
    x: Tensor,
    mask: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    heads: int,
    eps: Sequence[float],
    masked_score: float | None,
) -> Tensor:
    """Self-attention, residual and layer norm, then a GELU feed-forward, residual and layer norm. Only a GPU has it.

    - `x` is [sequences, tokens, width]. `weights` and `biases` are those of the query, key, value, output, up and down
      projections, then of the two norms. All are contiguous, and of one half-precision type.
    - `mask` broadcasts to [sequences, heads, tokens, tokens].
    - Without a `masked_score`, attention is spelled out in the type of `x`, and the mask is added to the scores.
    - With one, attention is torch's own and the mask is boolean. It must be what `masked_score_of` gives.
    """

    def project(index: int, rows: Tensor) -> Tensor:
        return F.linear(rows, weights[index], biases[index])

    def normalise(index: int, rows: Tensor) -> Tensor:
        return F.layer_norm(rows, rows.shape[-1:], weights[6 + index], biases[6 + index], eps[index])

    q, k, v = (project(index, x).unflatten(-1, (heads, -1)).transpose(1, 2) for index in range(3))
    scale = q.shape[-1] ** -0.5
    if masked_score is None:
        scores = q @ k.mT * scale
        mixed = (scores if mask is None else scores + mask).softmax(-1) @ v
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    x = normalise(0, project(3, mixed.transpose(1, 2).flatten(2).contiguous()) + x)
    return normalise(1, project(5, F.gelu(project(4, x))) + x)


def masked_score_of(x: Tensor, mask: Tensor | None, heads: int) -> float:
    """What torch's attention adds to a masked score here. With cuDNN it is finite, so a fully masked row is not 0."""
    ones = torch.ones_like(x).unflatten(-1, (heads, -1)).transpose(1, 2)
    finite = mask is not None and F.scaled_dot_product_attention(ones, ones, ones, torch.zeros_like(mask)).any()
    return torch.finfo(torch.float16).min if finite else -torch.inf


def candidates(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """The distribution that `sample` draws from for one row: temperature, then top-k (0 is all), then top-p.

    Tokens that tie with the last one kept are kept too.

    `sample(logits, temperature, top_k, top_p, seeds, positions)` takes contiguous [rows, vocabulary] logits and one
    setting a row (float32 temperature and top-p, int64 otherwise) and gives int64 [rows]. Temperature 0 takes the first
    largest logit. A draw depends on its own row, seed and position alone. A row of NaN still gives a valid token.
    """
    scores = logits.double() / temperature
    if 0 < top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
    ordered = scores.sort(descending=True).values
    mass = ordered.softmax(-1)
    least = ordered[mass.cumsum(-1) - mass < top_p][-1]
    return scores.masked_fill(scores < least, -torch.inf).softmax(-1)
