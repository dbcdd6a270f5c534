"""A post-norm encoder layer over a few rows, as seven overlapping kernels."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .device import chip_of, pin, power_of_two, release, wait
from .norm import layer_norm
from .projection import linears

QUERIES = 16


@triton.jit(do_not_specialize=["tokens", "sequence_stride", "head_stride", "query_stride"])
def _attend(
    qkv: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    sequence_stride: tl.tensor,
    head_stride: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    MASKED_SCORE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release(OVERLAP)
    sequence, head = tl.program_id(0), tl.program_id(1)
    query, key = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)[:, None], tl.arange(0, KEYS)
    column = tl.arange(0, BLOCK)[None, :]
    start, part = (sequence * tokens * HEADS + head) * WIDTH + column, tl.num_programs(0) * tokens * HEADS * WIDTH
    queries, keys = start + query * HEADS * WIDTH, start + key[:, None] * HEADS * WIDTH
    asking, answering = (query < tokens) & (column < WIDTH), (key[:, None] < tokens) & (column < WIDTH)
    wait(OVERLAP)
    q = tl.load(qkv + queries, asking, 0.0)
    k = tl.load(qkv + part + keys, answering, 0.0)
    v = tl.load(qkv + 2 * part + keys, answering, 0.0)
    if mask is not None:
        mask += sequence * sequence_stride + head * head_stride
        given = tl.load(mask + query * query_stride + key * key_stride, (query < tokens) & (key < tokens), 0)
    pin()

    scores = tl.dot(q, tl.trans(k)) * WIDTH**-0.5
    if mask is not None:
        if MASKED_SCORE is None:
            # Beside a huge mask the score is rounded away, which decides what a fully masked row attends to.
            scores = (scores + given.to(tl.float32)).to(q.dtype).to(tl.float32)
        else:
            scores += tl.where(given, 0.0, MASKED_SCORE)
    scores = tl.where(key < tokens, scores, -float("inf"))
    top = tl.max(scores, 1, keep_dims=True)
    shares = tl.exp(scores - top)
    mixed = tl.dot(shares.to(v.dtype), v) / tl.sum(shares, 1, keep_dims=True)
    if mask is not None and MASKED_SCORE is not None:
        mixed = tl.where(top == -float("inf"), 0.0, mixed)
    tl.store(out + queries, mixed, asking)


def _attention(qkv: Tensor, mask: Tensor | None, heads: int, masked_score: float | None) -> Tensor:
    """A program holds all the keys of its head."""
    _, sequences, tokens, width = qkv.shape
    out, keys, block = qkv.new_empty(qkv.shape[1:]), power_of_two(tokens, 32), power_of_two(width // heads, 16)
    strides = (0, 0, 0, 0) if mask is None else mask.expand(sequences, heads, tokens, tokens).stride()
    _attend[sequences, heads, triton.cdiv(tokens, QUERIES)](
        *(qkv, mask, out, tokens, *strides, masked_score, heads, width // heads, QUERIES, keys, block),
        num_warps=power_of_two(keys * block // 1024, 1, 4),
        **chip_of(qkv.device).launch,
    )
    return out


def encoder_layer(
    x: Tensor,
    mask: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    heads: int,
    eps: Sequence[float],
    masked_score: float | None,
) -> Tensor:
    """See `reference.encoder_layer`. The projections' weights are read early, as in `linear`."""
    mixed = _attention(linears(x, weights[:3], biases[:3]), mask, heads, masked_score)
    x = layer_norm(linears(mixed, weights[3:4], biases[3:4], residual=x)[0], weights[6], biases[6], eps[0])
    inner = linears(x, weights[4:5], biases[4:5], gelu=True)[0]
    return layer_norm(linears(inner, weights[5:6], biases[5:6], residual=x)[0], weights[7], biases[7], eps[1])
