"""`Encoder`: sentence embeddings and cross-encoder scores, replayed from graphs."""

import inspect
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from itertools import count, islice
from typing import Any, Self

import numpy
import torch
import transformers
from torch import Tensor

from orchestrator_workers.heads import Classify
from orchestrator_workers.protocol.errors import UsageError

from ..captured import Bucket
from ..config import whole_number
from ..controller import Orchestrator, options_from
from ..fitting import Dim
from ..ladder import Policy
from ..sources import Checkpoint
from ..step import Step
from . import batching
from .language_model import load_tokenizer
from .recipe import Recipe, read_recipe
from .tokens import Tokenizing, Tokens

_CHUNK = 512
"""Texts that are tokenised at once, while the ranks work on those before them."""
_MOST_IN_FLIGHT = 256
_LONGEST = 1 << 17


class Encoder:
    """A text encoder of `transformers` on the ranks of an `Orchestrator`, which is `.ranks`. Thread-safe.

    `model` is a Hub id, a folder, or a `transformers` model with `tokenizer=`. An input is a string, which is cut to
    `max_length` tokens, or a list of token ids. Results are float32, on the CPU.
    """

    def __init__(
        self,
        model: Any,
        *,
        max_length: int | None = None,
        tokenizer: Any = None,
        mode: str = "auto",
        strict: bool = False,
        **options: Any,
    ) -> None:
        self._policy, checked = Policy(mode, strict), options_from(options)
        if isinstance(tokenizer, (str, os.PathLike)):
            raise UsageError("tokenizer must be a tokenizer, such as AutoTokenizer.from_pretrained(name), not a name.")
        skeleton, recipe = model, Recipe()
        if isinstance(model, (str, os.PathLike)):
            model = Checkpoint(model, checked, base=True)
            skeleton = model.skeleton
            recipe = read_recipe(model.folder, None if checked.random_weights else model.fetch)
            tokenizer = load_tokenizer(model.folder, checked.trust_remote_code) if tokenizer is None else tokenizer
        _check(skeleton)
        self._name, self.tokenizer = type(skeleton).__name__, tokenizer
        self._classifies = self._name.endswith("ForSequenceClassification")
        self._head = Classify() if self._classifies else recipe.head()
        self._method = "forward" if self._classifies or skeleton.base_model is skeleton else "base_model"
        self.max_length = _limit(skeleton, tokenizer, recipe, max_length)
        config = skeleton.config.get_text_config()
        self._tokens = Tokenizing(tokenizer, config, recipe, self.max_length, pairs=self._classifies)
        self._steps: dict[int, Step] = {}
        self._capturing = threading.Lock()
        self.ranks = Orchestrator(model, **options)
        try:
            on_gpu = self.ranks.thread.fleet.connections[0].process.place.device != "cpu"
            self._sizes = batching.GPU if on_gpu else batching.CPU
            self._rows = batching.bucket_rows(self.max_length, self._sizes)
            for length in sorted(self._rows, reverse=True):  # The others then fit in the first one's memory.
                if length <= self._sizes.up_front:
                    self._step(length)
        except BaseException:
            self.close()
            raise

    @property
    def buckets(self) -> list[Bucket]:
        return [bucket for _, step in sorted(self._steps.items()) for bucket in step.buckets]

    def embed(self, texts: Iterable[Any]) -> Tensor:
        """One row for each text, in order, with the model's own pooling and normalisation."""
        if self._classifies:
            raise UsageError(f"A {self._name} gives scores and not embeddings. Use classify().")
        return self._run(texts)

    def classify(self, texts_or_pairs: Iterable[Any]) -> Tensor:
        """One row of logits for each text or pair of texts, in order."""
        if not self._classifies:
            raise UsageError(f"A {self._name} has no classification head. Use embed().")
        return self._run(texts_or_pairs)

    def close(self) -> None:
        self.ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _step(self, length: int) -> Step:
        """Batches are padded here, to exactly their bucket, as the model's attention mask is meant for."""
        with self._capturing:
            if length not in self._steps:
                example = self._tokens.example(self._rows[length][-1], length)
                axes = {0: Dim("batch", self._rows[length]), 1: Dim("length", [length])}
                self._steps[length] = self.ranks.capture(
                    example,
                    method=self._method,
                    dynamic=dict.fromkeys(example, axes),
                    mode=self._policy.mode,
                    strict=self._policy.strict,
                    pad=False,
                    head=self._head,
                )
            return self._steps[length]

    def _run(self, inputs: Iterable[Any]) -> Tensor:
        if isinstance(inputs, str):
            return self._run([inputs])[0]
        if isinstance(inputs, (bytes, Mapping)) or not isinstance(inputs, Iterable):
            raise UsageError(f"The inputs must be a list, not a {type(inputs).__name__}.")
        places: list[int] = []
        rows: list[Tensor] = []
        flying: deque[tuple[Future[Tensor], int]] = deque()

        def land(leave: int) -> None:
            while len(flying) > leave:
                future, real = flying.popleft()
                rows.append(self.ranks.thread.wait(future)[:real])

        for size, length, items in self._batches(iter(inputs)):
            tensors = self._tokens.tensors([tokens for _, tokens in items], size, length)
            places += [place for place, _ in items]
            flying.append((self._step(length).submit(**tensors), len(items)))
            land(_MOST_IN_FLIGHT)
        land(0)
        if not rows:  # Only the model knows how wide its rows are.
            return self._run([[0]])[:0]
        # NumPy, because torch's threads would take cores from the ranks and then spin on them.
        result = numpy.empty((len(places), *rows[0].shape[1:]), numpy.float32)
        result[places] = numpy.concatenate([part.numpy() for part in rows])
        return torch.from_numpy(result)

    def _batches(self, inputs: Iterator[Any]) -> Iterator[batching.Batch[tuple[int, Tokens]]]:
        batcher = batching.Batcher[tuple[int, Tokens]](self._rows, self._sizes)
        for first in count(0, _CHUNK):
            chunk = list(islice(inputs, _CHUNK))
            for item in enumerate(self._tokens.encode(chunk, first), first):
                if batch := batcher.add(item, len(item[1].ids)):
                    yield batch
            if len(chunk) < _CHUNK:
                break
        yield from batcher.rest()


def _check(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        raise UsageError(f"An Encoder needs a Hub id, a folder or a model of transformers, not a {name}.")
    parameters = inspect.signature(model.base_model.forward).parameters
    if not {"input_ids", "attention_mask"} <= parameters.keys() or "pixel_values" in parameters:
        raise UsageError(f"A {name} does not take just token ids and an attention mask. Use Orchestrator.capture().")
    if "decoder_input_ids" in parameters and not name.endswith("ForSequenceClassification"):
        raise UsageError(f'A {name} has a decoder too. Use Orchestrator.capture(..., method="encoder").')


def _limit(model: Any, tokenizer: Any, recipe: Recipe, asked: int | None) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (unused := getattr(table, "padding_idx", None)) is not None:  # RoBERTa counts positions from after that one.
        positions -= unused + 1
    positions = positions if positions > 0 else _LONGEST
    if asked is not None:
        return whole_number("max_length", asked, 4, positions)
    return int(min(recipe.max_length or getattr(tokenizer, "model_max_length", positions), positions))
