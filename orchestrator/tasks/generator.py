"""`Generator`: text generation with a paged KV cache and continuous batching, replayed from graphs."""

import math
import queue
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Self

import torch

from orchestrator_workers.protocol import messages as m
from orchestrator_workers.protocol import wire
from orchestrator_workers.protocol.errors import UsageError

from ..arguments import names_in
from ..captured import Bucket, Captured
from ..config import whole_number
from ..controller import Orchestrator, options_from
from ..futures import reject, settle
from ..ladder import Policy
from ..report import GenerationReport, StepReport
from ..router import GenerationJob, Router
from .language_model import LanguageModel, limits_of
from .text import TextStream, decode


@dataclass(frozen=True)
class Completion:
    text: str | None
    """Without special tokens or the stop string; None when the model has no tokenizer."""
    token_ids: list[int]
    """The new tokens, the one that stopped the generation included."""
    finish_reason: str
    """"stop" or "length"."""
    logits: torch.Tensor | None = field(default=None, compare=False, repr=False)
    """One row for each new token, if they were asked for."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_new_tokens: int = 128
    """A generation also ends at the end of the context."""
    temperature: float = 0
    """0 is greedy."""
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    """The same prompt and seed draw the same random numbers, in any batch and on any layout."""
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    logits: bool = False

    def __post_init__(self) -> None:
        whole_number("max_new_tokens", self.max_new_tokens, 0)
        if self.top_k is not None:
            whole_number("top_k", self.top_k, 0, 2**31 - 1)
        if self.seed is not None:
            whole_number("seed", self.seed, -(2**63), 2**64 - 1)
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise UsageError(f"temperature must be 0 or more, not {self.temperature!r}.")
        if self.top_p is not None and (not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1):
            raise UsageError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise UsageError(f"stop must be a string or a list of strings, none of them empty, not {self.stop!r}.")

    @property
    def stop_strings(self) -> list[Any]:
        return (
            [] if self.stop is None else list(self.stop) if isinstance(self.stop, (list, tuple, set)) else [self.stop]
        )


def _settings(given: Mapping[str, Any]) -> Settings:
    known = [field.name for field in fields(Settings)]
    for name in given.keys() - set(known):
        raise UsageError(f"Unknown setting {name!r}. The settings are {', '.join(known)}.")
    return Settings(**given)


def _listed(prompts: Any) -> list[Any]:
    """A single prompt counts as a list of one."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if not isinstance(prompts, Iterable) or isinstance(prompts, (Mapping, bytes, bytearray)):
        raise UsageError(f"prompts must be a list of prompts, not a {type(prompts).__name__}.")
    items = [prompts] if isinstance(prompts, str) else list(prompts)
    return [items] if items and all(isinstance(item, (Integral, Mapping)) for item in items) else items


def check_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None:
            whole_number(name, size, 1, 2**40 if name == "cache_tokens" else 2**16)


class _Meter:
    """Counts tokens, and the time during which any request was in flight. It lives on the fleet's thread."""

    def __init__(self, program: Captured, router: Router) -> None:
        self._program, self._router = program, router
        self.tokens, self._seconds, self._counted_to = 0, 0.0, 0.0

    def count(self, tokens: int, submitted_at: float) -> None:
        now = time.perf_counter()
        self._seconds += now - max(submitted_at, self._counted_to)
        self.tokens, self._counted_to = self.tokens + tokens, now

    def describe(self) -> tuple[StepReport, GenerationReport]:
        steps = dict(self._router.steps)
        total, replayed = sum(steps.values()), sum(count for (_, graph), count in steps.items() if graph)
        buckets = [
            replace(b, hits=steps.get((tuple(b.shape.items()), b.mode != "eager"), 0)) for b in self._program.buckets()
        ]
        speed = self.tokens / self._seconds if self._seconds else 0.0
        generation = GenerationReport(self.tokens, self._seconds, speed, total, replayed / total if total else 0.0)
        return StepReport("generate", buckets, {}), generation


class _Request:
    """Gathers one prompt's tokens."""

    def __init__(
        self, tokenizer: Any, settings: Settings, meter: _Meter, on_text: Callable[[str], None] | None
    ) -> None:
        self.future: Future[Completion] = Future()
        # `as_completed` and `wait` count a cancelled future as done only once it has been acknowledged.
        self.future.add_done_callback(lambda future: future.cancelled() and future.set_running_or_notify_cancel())
        self._tokenizer, self._meter, self._on_text = tokenizer, meter, on_text
        self._stream = TextStream(tokenizer, settings.stop_strings) if on_text or settings.stop_strings else None
        self._tokens: list[int] = []
        self._logits: list[bytes] = []
        self._pieces: list[str] = []
        self._submitted_at = time.perf_counter()

    def advance(self, progress: m.Progress) -> bool:
        self._meter.count(len(progress.tokens), self._submitted_at)
        self._logits += progress.logits
        reason = progress.finish_reason
        try:
            for count, token in enumerate(progress.tokens, 1):
                self._tokens.append(token)
                if self._stream:
                    self._pieces.append(self._stream.push(token, last=bool(reason) and count == len(progress.tokens)))
                    if self._on_text and self._pieces[-1]:
                        self._on_text(self._pieces[-1])
                    if self._stream.stopped:
                        reason = "stop"
                        break
        except Exception as error:  # A tokenizer's failure is this request's alone.
            reject(self.future, error)
        if reason:
            self.finish(reason)
        return not self.future.done()

    def finish(self, reason: str) -> None:
        def completion() -> Completion:
            text = "".join(self._pieces) if self._stream else self._tokenizer and decode(self._tokenizer, self._tokens)
            rows = [wire.loads(row) for row in self._logits[: len(self._tokens)]]
            return Completion(text, self._tokens, reason, torch.stack(rows) if rows else None)

        settle(self.future, completion)


class Generator:
    """A causal language model of `transformers` on the ranks of an `Orchestrator`, which is `.ranks`.

    A prompt is a string, which is used as it is, a list of token ids, or a list of chat messages.
    """

    def __init__(
        self,
        model: Any,
        *,
        max_batch: int | None = None,
        max_prefill_tokens: int | None = None,
        context: int | None = None,
        cache_tokens: int | None = None,
        tokenizer: Any = None,
        mode: str = "auto",
        compile: bool = False,
        split_at: Sequence[str] = (),
        strict: bool = False,
        **options: Any,
    ) -> None:
        policy = Policy(mode, strict)
        check_sizes(max_batch=max_batch, max_prefill_tokens=max_prefill_tokens, cache_tokens=cache_tokens)
        if not isinstance(model, LanguageModel):
            model = LanguageModel(model, options_from(options), tokenizer, context)
        self._model = model
        self.ranks = Orchestrator(model.model, **options)
        try:
            if model.limits is None:
                model.learn(next(iter(self.ranks.apply(limits_of).values())))
            connections = self.ranks.thread.fleet.connections
            on_gpu = connections[0].process.place.device != "cpu"
            free = min(c.loaded.free_bytes // c.process.place.sharing for c in connections if c.loaded)
            max_batch = int(max_batch or (256 if on_gpu else 16))
            per_step = max(int(max_prefill_tokens or (2048 if on_gpu else 128)), max_batch, 2)
            sizes = max_batch, per_step, model.context, free // 2, cache_tokens and int(cache_tokens)
            spec = m.DecoderSpec(*sizes, bool(compile), names_in(split_at))
            self._program = self.ranks.thread.add(spec, policy)
            self._program.warn(stacklevel=2)
        except BaseException:
            self.close()
            raise
        self._meter = _Meter(self._program, self.ranks.thread.fleet.router)
        self.ranks.describe_generation = self._meter.describe
        self._seeds = random.Random(self.ranks.seed)

    @property
    def tokenizer(self) -> Any:
        return self._model.tokenizer

    @property
    def buckets(self) -> list[Bucket]:
        return self._meter.describe()[0].buckets

    def generate(self, prompts: Iterable[Any], **settings: Any) -> list[Completion]:
        """One completion for each prompt, in order. `Settings` has the options; a list gives each prompt its own."""
        futures = self.submit(prompts, **settings)
        try:
            return [self.ranks.thread.wait(future) for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def submit(self, prompts: Iterable[Any], **settings: Any) -> list[Future[Completion]]:
        """Like `generate`, but returns at once. Cancelling a future stops its generation."""
        prompts = _listed(prompts)
        lists: dict[str, Any] = {
            k: v for k, v in settings.items() if k != "stop" and isinstance(v, (list, tuple, range))
        }
        for name in (name for name, values in lists.items() if len(values) != len(prompts)):
            raise UsageError(f"{name} has {len(lists[name])} values for {len(prompts)} prompts.")
        shared = {name: value for name, value in settings.items() if name not in lists}
        alike = _settings(shared)
        each = [
            _settings(shared | {k: v[i] for k, v in lists.items()}) if lists else alike for i in range(len(prompts))
        ]
        return self._start([(f"Prompt {i}", *pair) for i, pair in enumerate(zip(prompts, each, strict=True))], None)

    def stream(self, prompt: Any, **settings: Any) -> Iterator[str]:
        """Yield the text as it is generated. Closing the iterator stops the generation."""
        self._model.need_tokenizer("A stream yields text")
        pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        (future,) = self._start([("The prompt", prompt, _settings(settings))], pieces.put)
        future.add_done_callback(lambda _: pieces.put(None))

        def read() -> Iterator[str]:
            try:
                yield ""
                yield from iter(pieces.get, None)  # type: ignore[misc]
                future.result()
            finally:
                future.cancel()

        reader = read()
        next(reader)  # Closing or dropping a generator that has not started would skip its `finally`.
        return reader

    def _start(
        self, wanted: list[tuple[str, Any, Settings]], on_text: Callable[[str], None] | None
    ) -> list[Future[Completion]]:
        """Every prompt is checked before any starts."""
        self._program.warn(stacklevel=4)
        prompts = [self._prompt(*one, urgent=on_text is not None) for one in wanted]
        requests = [_Request(self.tokenizer, settings, self._meter, on_text) for _, _, settings in wanted]
        jobs = []
        for prompt, request in zip(prompts, requests, strict=True):
            if not prompt.max_new_tokens:
                request.finish("length")
                continue
            job = GenerationJob(
                program=self._program,
                prompt=prompt,
                advance=request.advance,
                fail=lambda error, future=request.future: reject(future, error),  # type: ignore[misc]
            )
            request.future.add_done_callback(lambda _, job=job: setattr(job, "dropped", True))  # type: ignore[misc]
            jobs.append(job)
        self.ranks.thread.submit(*jobs)
        return [request.future for request in requests]

    def _prompt(self, label: str, prompt: Any, settings: Settings, urgent: bool) -> m.Prompt:
        model, tokens = self._model, self._model.encode(prompt, label)
        assert model.limits and model.context
        if settings.stop_strings:
            model.need_tokenizer("stop is text")
        count = min(int(settings.max_new_tokens), model.context - len(tokens))
        if len(tokens) + count - 1 > (room := self._program.defined.cache_tokens):
            raise UsageError(
                f"{label} needs up to {len(tokens) + count - 1} tokens of KV cache, and a replica has {room}. "
                "Lower max_new_tokens, or raise cache_tokens."
            )
        seed = self._seeds.getrandbits(63) if settings.seed is None else int(settings.seed) % 2**63
        temperature = float(settings.temperature) if settings.temperature >= 1e-6 else 0.0
        sampling = m.Sampling(temperature, int(settings.top_k or 0), float(settings.top_p or 1), seed)
        stop_tokens = frozenset() if settings.ignore_eos else model.limits.stop_tokens
        return m.Prompt(0, tokens, count, sampling, stop_tokens, urgent or bool(settings.stop_strings), settings.logits)

    def close(self) -> None:
        self.ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
