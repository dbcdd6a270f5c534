"""The smallest kernel. Triton reads a kernel's source, so it needs a module that imports Triton at the top."""

import torch
import triton
import triton.language as tl


@triton.jit
def _double(values):  # type: ignore[no-untyped-def]
    tl.store(values, tl.load(values) * 2)


def doubles() -> bool:
    value = torch.full((1,), 21, device="cuda")
    _double[(1,)](value)
    return value.item() == 42
