"""A step's inputs as one integer array, so that they reach the device in one copy."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy

from ..kernels.reference import TILE
from ..protocol.votes import Shape
from .scheduler import Batch

ON_DEVICE = -1
"""In place of a token that the step before this one drew, and that the host has not seen yet."""


class Fields(NamedTuple):
    # One for each token.
    tokens: Any
    positions: Any
    sequences: Any
    # One for each row of logits.
    drawn_from: Any
    drawn_for: Any
    drawn_at: Any
    top_k: Any
    seeds: Any
    temperature: Any
    top_p: Any
    # Two for each tile.
    tiles: Any


class InputLayout:
    """A decode bucket has one token for each sequence; a prefill bucket has any mix of chunks.

    Padding belongs to sequence -1: it writes no page, and its draws land in a spare row.
    """

    def __init__(self, shape: Shape, max_batch: int) -> None:
        ((kind, self.tokens),) = shape
        self.prefill = kind == "tokens"
        rows = min(1 << (self.tokens - 1).bit_length() if self.prefill else self.tokens, max_batch)
        self._lengths = [self.tokens] * 3 + [rows] * 7 + [2 * (self.tokens // TILE + rows) * self.prefill]
        self._starts = [0, *accumulate(length + length % 2 for length in self._lengths)]  # Kernels like 16 bytes.
        self.size = self._starts[-1]

    def fields(self, array: Any, float32: Any) -> Fields:
        """Views of a NumPy array or a tensor."""
        views = [array[start:stop] for start, stop in pairwise(self._starts)]
        views[8:10] = [view.view(float32) for view in views[8:10]]
        return Fields(*(view[:length] for view, length in zip(views, self._lengths, strict=True)))

    def encode(self, batch: Batch, array: numpy.ndarray, into: Fields) -> None:
        """Fill `array`, whose fields are `into`."""
        array.fill(0)
        into.sequences.fill(-1)
        into.drawn_for.fill(-1)
        at = drawn = tile = 0
        for sequence, row, start, length, samples in batch.chunks:
            if length == 1:
                into.tokens[at] = sequence.tokens[start] if start < len(sequence.tokens) else ON_DEVICE
                into.positions[at], into.sequences[at] = start, row
            else:
                into.tokens[at : at + length] = sequence.tokens[start : start + length]
                into.positions[at : at + length] = numpy.arange(start, start + length)
                into.sequences[at : at + length] = row
            for first in range(at, at + length, TILE) if self.prefill else ():
                into.tiles[tile : tile + 2] = first, min(TILE, at + length - first)
                tile += 2
            at += length
            if samples or not self.prefill:  # A decode step has a row of logits for every token.
                into.drawn_from[drawn], into.drawn_for[drawn] = at - 1, row
                if (sampling := sequence.prompt.sampling).temperature:
                    into.drawn_at[drawn], into.seeds[drawn] = start + length, sampling.seed
                    into.temperature[drawn], into.top_p[drawn] = sampling.temperature, sampling.top_p
                    into.top_k[drawn] = sampling.top_k
                drawn += 1
