"""What differs between GPUs, and between a GPU and Triton's interpreter.

From Hopper on, a kernel starts while those before it still run, and any number of them may be unfinished. So a
program with work to do calls `wait`, and before that it writes nothing and trusts nothing that it reads. It may
prefetch into the L2 cache, which later writes keep coherent. There are two exceptions: the weight matrix of `linear`,
and decode attention's cache, page table, positions and sequences. One of torch's own kernels, which never overlap, must
come between the last write to those and their use. In a step, the look-up of the tokens does.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, num_threads

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


class Chip(NamedTuple):
    """The facts about a GPU that choose tiles."""

    processors: int
    shared_bytes: int
    """Most shared memory for one program."""
    overlaps: bool
    """Whether it has programmatic dependent launch."""
    fragments: bool
    """Whether its tensor cores take what `fragments` loads. Before Ampere it would all pass through shared memory."""

    @property
    def launch(self) -> dict[str, bool]:
        """The keywords that every kernel is launched with. Triton's default for fused multiply-adds ends with 3.9."""
        return {"OVERLAP": self.overlaps, "launch_pdl": self.overlaps, "enable_fp_fusion": True}


@cache
def chip_of(device: torch.device) -> Chip:
    if triton.knobs.runtime.interpret:
        return Chip(processors=8, shared_bytes=99 << 10, overlaps=False, fragments=True)
    facts = torch.cuda.get_device_properties(device)
    shared_bytes = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Chip(facts.multi_processor_count, shared_bytes, facts.major >= 9, facts.major >= 8)


def power_of_two(size: int, least: int = 1, most: int = 1 << 30) -> int:
    """Round up to a power of two, then clamp."""
    return max(least, min(most, 1 << max(size - 1, 0).bit_length()))


@triton.jit
def release(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start.

    Before `wait` suits small programs. Large ones that start so early seem to crowd onto the few processors with room.
    """
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait(OVERLAP: tl.constexpr) -> None:
    """Wait until every earlier kernel has finished and its writes are visible."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def pin(FIRMLY: tl.constexpr = False) -> None:
    """Start the loads above before those below. The assembler would move each down to its use, and wait there.

    Arithmetic passes a barrier. Nothing passes a trap, at a cost in registers. It never fires: no grid is empty.
    """
    if FIRMLY and _COMPILED:
        never: tl.constexpr = "{ .reg .pred p; mov.u32 $0, %nctaid.x; setp.eq.u32 p, $0, 0; @p trap; }"
        tl.inline_asm_elementwise(never, "=r", [], dtype=tl.int32, is_pure=False, pack=1)
    else:
        tl.debug_barrier()


@triton.jit
def threads() -> tl.tensor:
    """One index a thread. Threads share the elements of a smaller tensor, and each would repeat its prefetch."""
    return tl.arange(0, num_threads())


@triton.jit
def prefetch(starts: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> None:
    """Ask for `COUNT` elements from each of `starts` to be brought into the L2 cache. Needs Hopper."""
    SIZE: tl.constexpr = COUNT * starts.dtype.element_ty.primitive_bitwidth // 128 * 16
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [starts.to(tl.int64) & -16, tl.where(mask, SIZE, 0)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_vector(vector: tl.tensor, COUNT: tl.constexpr) -> None:
    """Have the first program prefetch a vector that all will read, if there is one."""
    if vector is not None:
        prefetch(vector + threads(), threads() + tl.program_id(0) + tl.program_id(1) == 0, COUNT)
