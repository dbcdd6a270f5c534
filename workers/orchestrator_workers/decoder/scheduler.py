"""Continuous batching over a paged cache. It decides from its inputs alone, so a replica's ranks decide alike."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ..protocol.messages import Prompt


@dataclass(eq=False)
class Sequence:
    prompt: Prompt
    tokens: list[int]
    """The prompt, then each new token that has reached the host."""
    unread: int = 0
    """Tokens that launched steps will produce."""
    cached: int = 0
    """Positions that launched steps will have put in the cache."""
    row: int = -1
    pages: list[int] = field(default_factory=list)

    @property
    def remaining(self) -> int:
        return len(self.prompt.tokens) + self.prompt.max_new_tokens - len(self.tokens)


class Chunk(NamedTuple):
    sequence: Sequence
    row: int
    start: int
    length: int
    samples: bool
    """It reaches the end of the sequence, so the step draws a token for it."""


@dataclass
class Batch:
    chunks: list[Chunk] = field(default_factory=list)
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)
    """Row, column and page of each new entry of the page table."""
    tokens: int = 0


class Scheduler:
    """Older sequences go first. When pages run out the youngest gives up its own, and is computed again later.

    Every sequence must fit the cache by itself, so the oldest can always finish.
    """

    def __init__(self, rows: int, tokens_per_step: int, pages: int, page_size: int) -> None:
        self._budget, self._page_size = tokens_per_step, page_size
        self._free_rows, self._free_pages = list(reversed(range(rows))), list(reversed(range(pages)))
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._live: dict[int, Sequence] = {}

    def __bool__(self) -> bool:
        return bool(self._live)

    def add(self, prompt: Prompt) -> None:
        self._live[prompt.request] = Sequence(prompt, list(prompt.tokens))
        self._waiting.append(self._live[prompt.request])

    def remove(self, request: int) -> None:
        if sequence := self._live.pop(request, None):
            self._evict(sequence) if sequence.row >= 0 else self._waiting.remove(sequence)

    def next_batch(self) -> Batch:
        """The next step, which may be planned before the tokens of the one before it are known."""
        batch, index, preempted = Batch(), 0, False
        while batch.tokens < self._budget and (index < len(self._running) or (not preempted and self._admit())):
            sequence = self._running[index]
            index += 1
            if sequence.unread >= sequence.remaining:
                continue
            lacking = len(sequence.tokens) + sequence.unread - sequence.cached
            length = min(lacking, self._budget - batch.tokens)
            needed = self._pages_for(sequence.cached + length) - len(sequence.pages)
            while needed > len(self._free_pages) and sequence.row >= 0:
                self._waiting.appendleft(self._running[-1])
                self._evict(self._running[-1])
                preempted = True
            if sequence.row < 0:
                break
            for _ in range(needed):
                sequence.pages.append(self._free_pages.pop())
                batch.new_pages.append((sequence.row, len(sequence.pages) - 1, sequence.pages[-1]))
            batch.chunks.append(Chunk(sequence, sequence.row, sequence.cached, length, length == lacking))
            batch.tokens += length
            sequence.cached += length
            sequence.unread += length == lacking
        return batch

    def accept(self, sequence: Sequence, token: int) -> tuple[bool, str | None]:
        """Take a drawn token. Returns whether the sequence still wanted one, and why it ends here, if it does."""
        sequence.unread -= 1
        if self._live.get(sequence.prompt.request) is not sequence:
            return False, None
        sequence.tokens.append(token)
        reason = "stop" if token in sequence.prompt.stop_tokens else None if sequence.remaining else "length"
        if reason:
            self.remove(sequence.prompt.request)
        return True, reason

    def _admit(self) -> bool:
        if not self._waiting or not self._free_rows or self._waiting[0].unread:
            return False
        # A page is kept back for each running sequence, or the newcomer would soon be evicted again.
        if self._pages_for(len(self._waiting[0].tokens)) + len(self._running) > len(self._free_pages):
            return False
        self._running.append(self._waiting.popleft())
        self._running[-1].row = self._free_rows.pop()
        return True

    def _evict(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._free_rows.append(sequence.row)
        self._free_pages += reversed(sequence.pages)
        sequence.row, sequence.pages, sequence.cached = -1, [], 0

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
