"""Loads that put each element in the very register from which a tensor core takes it.

Triton sends a product's operands through shared memory, unless they already lie where they are needed. It gives each
thread one row of 8 elements of a load, so the indices here say what each thread is to have. The order within a sum is
free, and that lets a thread's 8 be adjacent in memory. Under any other layout the results are the same, only slower.

Each warp has a product of its own: `WARPS` is the first dimension of every operand.
"""

import triton
import triton.language as tl


@triton.jit
def _grid(OUTER: tl.constexpr, INNER: tl.constexpr, WARPS: tl.constexpr) -> tuple[tl.tensor, ...]:
    piece = tl.arange(0, OUTER * INNER * WARPS * 32)[:, None]
    turn = piece // (WARPS * 32)
    return turn // INNER, turn % INNER, piece // 32 % WARPS, piece // 4 % 8, piece % 4, tl.arange(0, 8)[None, :]


@triton.jit
def repeated(x: tl.tensor, OUTER: tl.constexpr, TIMES: tl.constexpr) -> tl.tensor:
    """Each of the `OUTER` parts of a load, `TIMES` over."""
    x = tl.reshape(x, [OUTER, 1, x.shape[0] // OUTER, x.shape[1]])
    return tl.reshape(
        tl.broadcast_to(x, [OUTER, TIMES, x.shape[2], x.shape[3]]), [OUTER * TIMES * x.shape[2], x.shape[3]]
    )


@triton.jit
def along(ROWS: tl.constexpr, DEPTH: tl.constexpr, WARPS: tl.constexpr, SHARED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The warp, row and column to load, of a matrix that is summed along its rows. Warps may share the columns out."""
    chunk, octet, warp, row, quad, element = _grid(DEPTH // 32, ROWS // 8, WARPS)
    if SHARED:
        chunk = chunk * WARPS + warp
    return warp, octet * 8 + row, (chunk * 4 + quad) * 8 + element


@triton.jit
def from_along(x: tl.tensor, ROWS: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """What was loaded from `along` as [warps, rows, depth], with the depth in the order of `shuffled`."""
    DEPTH: tl.constexpr = x.numel // (WARPS * ROWS)
    x = tl.permute(tl.reshape(x, [DEPTH // 32, ROWS // 8, WARPS, 8, 4, 4, 2]), [2, 1, 3, 0, 5, 4, 6])
    return tl.reshape(x, [WARPS, ROWS, DEPTH])


@triton.jit
def shuffled(x: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.reshape(x, [x.shape[0], x.shape[1] // 32, 4, 4, 2]), [0, 1, 3, 2, 4]), x.shape)


@triton.jit
def across(ROWS: tl.constexpr, WIDTH: tl.constexpr, WARPS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The warp, row and column to load, of a matrix whose rows are summed."""
    chunk, pairs, warp, column, quad, element = _grid(WIDTH // 64, ROWS // 4, WARPS)
    return warp, pairs // 2 * 8 + quad * 2 + pairs % 2, (chunk * 8 + column) * 8 + element


@triton.jit
def from_across(x: tl.tensor, ROWS: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """What was loaded from `across` as [warps, width, rows], with the width in the order that `unshuffled` undoes."""
    WIDTH: tl.constexpr = x.numel // (WARPS * ROWS)
    x = tl.permute(tl.reshape(x, [WIDTH // 64, ROWS // 8, 2, WARPS, 8, 4, 8]), [3, 0, 6, 4, 1, 5, 2])
    return tl.reshape(x, [WARPS, WIDTH, ROWS])


@triton.jit
def unshuffled(x: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.reshape(x, [x.shape[0], x.shape[1] // 64, 8, 8]), [0, 1, 3, 2]), x.shape)


@triton.jit
def summed(x: tl.tensor) -> tl.tensor:
    """The sum over the warps. It passes through shared memory once, where `tl.sum` would also shuffle each element."""
    x = tl.permute(x, [1, 2, 0])
    for _ in tl.static_range(5):
        if x.shape[2] > 1:
            even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1], x.shape[2] // 2, 2]))
            x = even + odd
    return tl.reshape(x, [x.shape[0], x.shape[1]])
