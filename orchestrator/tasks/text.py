"""Turns tokens into text as they arrive, and watches for stop strings."""

from collections.abc import Sequence
from typing import Any


def decode(tokenizer: Any, tokens: Sequence[int]) -> str:
    return tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)


class TextStream:
    def __init__(self, tokenizer: Any, stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._tokens: list[int] = []
        self._context = self._decoded = 0
        self._held = ""
        self.stopped = False

    def push(self, token: int, last: bool) -> str:
        """The text that is now certain. Half a character, or the start of a stop string, is held back."""
        self._tokens.append(token)
        # A token's text can depend on the one before it, so that one is decoded with it and then taken off.
        before = decode(self._tokenizer, self._tokens[self._context : self._decoded])
        text = decode(self._tokenizer, self._tokens[self._context :])
        if last or (len(text) > len(before) and not text.endswith("\N{REPLACEMENT CHARACTER}")):
            self._held += text[len(before) :]
            self._context, self._decoded = self._decoded, len(self._tokens)
        if found := [at for stop in self._stop if (at := self._held.find(stop)) >= 0]:
            self.stopped = True
            return self._held[: min(found)]
        starts = range(len(self._held) * (not last))
        keep = next(
            (at for at in starts if any(stop.startswith(self._held[at:]) for stop in self._stop)), len(self._held)
        )
        certain, self._held = self._held[:keep], self._held[keep:]
        return certain
