"""Turns an encoder's texts into token ids, and batches of those into tensors."""

import copy
from collections.abc import Sequence
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from orchestrator_workers.protocol.errors import UsageError

from .recipe import Recipe


class Tokens(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int] | None = None


class Tokenizing:
    def __init__(self, tokenizer: Any, config: Any, recipe: Recipe, limit: int, pairs: bool) -> None:
        self._tokenizer, self._recipe, self._limit, self._pairs = tokenizer, recipe, limit, pairs
        self._vocabulary = config.vocab_size
        pads = (getattr(source, "pad_token_id", None) for source in (config, tokenizer))
        self._pad = next((pad for pad in pads if pad is not None and 0 <= pad < self._vocabulary), 0)
        sample = {} if tokenizer is None else tokenizer("a", "b") if pairs else tokenizer("a")
        self._typed = any(sample.get("token_type_ids", ()))
        # The Python wrapper costs more than the tokenising does. Its settings are shared, so this takes a copy.
        self._core = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
        if self._core is not None:
            self._core.no_padding()
            self._core.enable_truncation(limit, strategy="longest_first", direction=tokenizer.truncation_side)
            self._core.encode_special_tokens = tokenizer.split_special_tokens

    def encode(self, items: Sequence[Any], first: int) -> list[Tokens]:
        """`first` is the place of `items[0]` among the caller's inputs."""
        read = [self._read(item, place) for place, item in enumerate(items, first)]
        encoded = iter(self._tokenize([item for item in read if not isinstance(item, Tokens)]))
        tokens = [item if isinstance(item, Tokens) else next(encoded) for item in read]
        for place, one in enumerate(tokens, first):
            if not one.ids:
                raise UsageError(f"Input {place} has no tokens.")
        return tokens

    def _read(self, item: Any, place: int) -> Any:
        if isinstance(item, str):
            item = self._recipe.prompt + item
            return item.lower() if self._recipe.lower_case else item
        item = item.tolist() if hasattr(item, "tolist") else item
        parts: Sequence[Any] = item if isinstance(item, (list, tuple)) else [None]
        if self._pairs and len(parts) == 2 and all(isinstance(part, str) for part in parts):
            return self._read(parts[0], place), parts[1].lower() if self._recipe.lower_case else parts[1]
        if not all(isinstance(part, Integral) for part in parts):
            kinds = "a string, a pair of strings" if self._pairs else "a string"
            raise UsageError(f"Input {place} must be {kinds} or a list of token ids, not {item!r:.60}.")
        if len(parts) > self._limit:
            raise UsageError(f"Input {place} has {len(parts)} token ids, and the model takes {self._limit}.")
        if not all(0 <= part < self._vocabulary for part in parts):
            raise UsageError(f"Input {place} has a token id outside the model's {self._vocabulary}.")
        return Tokens(parts)

    def _tokenize(self, texts: list[Any]) -> list[Tokens]:
        if texts and self._tokenizer is None:
            raise UsageError("The model has no tokenizer. Pass tokenizer=, or give lists of token ids.")
        try:
            if self._core is not None:
                made = self._core.encode_batch_fast(texts)
                return [Tokens(one.ids, one.type_ids if self._typed else None) for one in made]
            parts = ((text,) if isinstance(text, str) else text for text in texts)
            made = [self._tokenizer(*part, truncation=True, max_length=self._limit) for part in parts]
            return [Tokens(one["input_ids"], one["token_type_ids"] if self._typed else None) for one in made]
        except Exception as error:  # The tokenizers library raises the bare type.
            raise UsageError(f"The tokenizer refused a text: {error}") from error

    def example(self, rows: int, length: int) -> dict[str, Tensor]:
        """Texts of several lengths, so that a graph which mishandled the mask would fail its verification."""
        chance = numpy.random.default_rng(0)
        lengths = [max(1, length - 1 - row % length) for row in range(rows)]
        texts = [Tokens(chance.integers(self._vocabulary, size=n).tolist(), [0] * (n - 1) + [1]) for n in lengths]
        return self.tensors(texts, rows, length)

    def tensors(self, texts: Sequence[Tokens], rows: int, length: int) -> dict[str, Tensor]:
        """Spare rows get one token, since attending to none is undefined."""
        texts = [*texts, *[Tokens([self._pad])] * (rows - len(texts))]
        real = numpy.arange(length) < numpy.array([len(text.ids) for text in texts])[:, None]
        arrays = {"input_ids": numpy.full(real.shape, self._pad, numpy.int32), "attention_mask": real}
        arrays["input_ids"][real] = numpy.fromiter(chain.from_iterable(text.ids for text in texts), numpy.int32)
        if arrays["input_ids"].max() >= self._vocabulary:
            raise UsageError(f"The tokenizer gave a token id outside the model's {self._vocabulary}.")
        if self._typed:
            types = chain.from_iterable(text.types or [0] * len(text.ids) for text in texts)
            arrays["token_type_ids"] = numpy.zeros(real.shape, numpy.int8)
            arrays["token_type_ids"][real] = numpy.fromiter(types, numpy.int8)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
