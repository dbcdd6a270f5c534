"""A rank's end of the mailbox."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from .capture.bucket import Bucket
from .protocol import messages as m
from .protocol import wire
from .protocol.mailbox import ASK, DONE, LETTER, MOST_LABELS, REPLY, Memory, forms_of

DELIVERED = m.Called(None)


@dataclass
class Letter:
    """All calls of one bucket with one set of shapes."""

    call: m.Call
    inputs: list[Tensor]
    firsts: tuple[int, ...]
    """For each input, the first place where the caller gave that very tensor."""
    bucket: Bucket | None = None
    replay: Callable[[], None] | None = None
    """Of that bucket, from the inputs to the reply."""

    def copies(self) -> list[Tensor]:
        own = {first: self.inputs[first].clone() for first in set(self.firsts)}
        return [own[first] for first in self.firsts]


class Inbox:
    def __init__(self, address: m.OpenMailbox, tp_rank: int) -> None:
        with open(address.memory, "r+b") as file:
            self._memory = Memory(file.fileno())
        # Open both ways, so that a pipe does not hang up when the controller drops its end.
        self.bell, self._replies = (os.open(path, os.O_RDWR) for path in (address.bells[tp_rank], address.replies))
        self._leads = tp_rank == 0
        self._letters: dict[bytes, Letter] = {}
        self._answer = m.Answer(0, DELIVERED)
        self.forget()

    def close(self) -> None:
        os.close(self.bell)
        os.close(self._replies)

    def forget(self) -> None:
        """Letters hold on to their buckets' programs."""
        self._letters.clear()
        self.letter = Letter(m.Call(0, None, None), [], ())

    def take(self) -> m.Call:
        os.read(self.bell, 1)
        label = self._memory.label(LETTER)
        if label not in self._letters:
            if len(self._letters) >= MOST_LABELS:
                self.forget()
            program, bucket, forms, firsts = pickle.loads(label)
            self._letters[label] = Letter(
                m.Call(program, bucket, None), self._memory.tensors(LETTER, label, forms) or [], firsts
            )
        self.letter = self._letters[label]
        return self.letter.call

    def replay(self, bucket: Bucket) -> bool:
        """Answer the letter from this bucket's graph, if it fits and so do the results."""
        letter = self.letter
        if letter.bucket is not bucket:
            letter.bucket, letter.replay = bucket, self._bind(bucket, letter.inputs)
        if letter.replay:
            letter.replay()
        return letter.replay is not None

    def _bind(self, bucket: Bucket, inputs: list[Tensor]) -> Any:
        cut = bucket.cut_for(inputs)
        label = wire.dumps((bucket.spec, forms_of(cut.results)), answer=True)
        if not cut.fits or (replies := self._memory.tensors(REPLY, label, forms_of(cut.results))) is None:
            return None
        set_label, leads = self._memory.set_label, self._leads

        def replay() -> None:
            results = bucket.call(inputs)  # No view of the graph's memory is kept here, or it would outlive a reset.
            if leads:
                set_label(REPLY, label)
                for reply, result in zip(replies, results, strict=True):
                    reply.copy_(result)

        return replay

    def finish(self, answer: m.Answer) -> None:
        self._answer = answer
        os.write(self._replies, DONE if answer.value is DELIVERED else ASK)

    def collect(self, number: int) -> m.Answer:
        answer, self._answer = self._answer, m.Answer(0, DELIVERED)
        return replace(answer, number=number)
