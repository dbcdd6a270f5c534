"""A language model's step, as a client of the capture engine: tokens of many sequences in, one new token each out."""

import functools
import inspect
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..capture.breaks import wrapped_by
from ..capture.plan_check import check_plan
from ..capture.program import Program
from ..capture.runner import planned
from ..capture.verification import Judge, distance
from ..fusion.attention import Attending, PagedStep, attention_function, attention_of, paged, unsupported
from ..fusion.rewrite import Fusion
from ..kernels import ops, reference
from ..kernels.reference import PAGE
from ..parallel.collectives import all_gather
from ..parallel.group import Group
from ..parallel.shard import Shard
from ..patching import override
from ..protocol.errors import OrchestratorError, UsageError
from ..protocol.messages import DecoderSpec, Prompt
from ..protocol.votes import Plan, Shape
from .inputs import InputLayout
from .scheduler import Batch, Chunk, Scheduler
from .scheduler import Sequence as Generation


def _doubling(first: int, last: int, device: torch.device) -> list[int]:
    """On a GPU the second size takes as long as the third, so it is left out."""
    sizes = [size for power in range(last.bit_length()) if first <= (size := 1 << power) < last]
    return [size for size in sizes if size != 2 * first or device.type == "cpu"] + [last]


class DecoderProgram(Program):
    def __init__(self, shard: Shard, group: Group, fusion: Fusion, spec: DecoderSpec) -> None:
        device, modules = torch.device(group.place.device), dict(shard.model.named_modules())
        decode = [(("batch", size),) for size in _doubling(1, spec.max_batch, device)]
        prefill = [(("tokens", size),) for size in _doubling(32, spec.max_prefill_tokens, device)]
        super().__init__((*decode, *prefill), device, modules, pads_itself=True, pins_inputs=True)
        self.spec = spec
        self.layouts = {shape: InputLayout(shape, spec.max_batch) for shape in self.buckets}
        self._first_prefill = prefill[0]
        self.page_table = torch.zeros(spec.max_batch, -(-spec.context // PAGE), dtype=torch.int32, device=self.device)
        self.latest = torch.zeros(spec.max_batch + 1, dtype=torch.int64, device=self.device)
        """The token last drawn for each row of the page table, and a spare row for padding."""
        self._shard, self._group, self._model = shard, group, shard.model.eval()
        self._kernel: Callable[..., Tensor] = ops.attention
        self._unmasked = torch.ones(1, spec.max_prefill_tokens, dtype=torch.bool, device=self.device)
        self._keeps_logits = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        self.caches: list[Tensor] | None = None
        self._layers: list[Attending] = []
        self.split(spec.split_at, spec.compile)
        with ThreadPoolExecutor(1) as meanwhile:
            if device.type == "cuda":
                meanwhile.submit(ops.gpu_builder().get_ready)
            self._discover(fusion)
        self.pages = self._count_pages()
        self.cache_tokens = self.pages * PAGE
        self.caches = [
            torch.empty(2, self.pages, how.kv_heads, PAGE, how.width, dtype=how.dtype, device=self.device)
            for how in self._layers
        ]
        self.scratch = [self.page_table, self.latest, *self.caches]
        self.optimisations += [fusion.applied] if fusion else []
        if device.type == "cuda" and group.least(group.place.threads) > 1:
            self._build_kernels()

    def scheduler(self) -> Scheduler:
        return Scheduler(self.spec.max_batch, self.spec.max_prefill_tokens, self.pages, PAGE)

    def _discover(self, fusion: Fusion) -> None:
        """One pass shows how each layer attends, and which layers can be fused."""
        shape = self._first_prefill
        inputs = self.example(shape)

        def run() -> None:
            self._logits(self.layouts[shape], inputs[0])

        try:
            with planned(self, Plan("eager")):  # A block that holds a split point cannot be fused away.
                fusion.fuse_decoder(
                    self._model, self._shard.layout.styles, self.spec.context, run, not self.spec.compile
                )
        except (OrchestratorError, torch.OutOfMemoryError):
            raise
        except (AttributeError, IndexError, TypeError, ValueError, RuntimeError) as error:
            if "_Causal" in str(error):
                raise unsupported("what its layers do to the attention mask") from error
            raise unsupported(f"what its layers do with their inputs ({type(error).__name__}: {error})") from error
        if not self._layers:
            raise unsupported("a model without attention layers")
        config = self._model.config.get_text_config()  # type: ignore[union-attr, operator]
        # Without layer types, the cache of transformers forgets what is past this window, whatever the masks allow.
        window = None if getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)
        if window and window < self.spec.context and not any(how.window for how in self._layers):
            raise unsupported(f"a sliding window that its masks ignore. It can run with context={window}")

    def _build_kernels(self) -> None:
        """Compile them side by side. If the first bucket lacks none, the cache is taken to be warm."""
        with ops.gpu_builder().Builder(self._group.place.threads) as builder:
            with builder.in_place_of_launches(), planned(self, Plan("full", True)):
                for shape in self.buckets:
                    self._group.attempt(functools.partial(self.run, shape, self.example(shape)))
                    if self._group.everyone(not builder.started):
                        break
            self._context_page  # noqa: B018 - It needs none of them, so this is the time to work it out.

    def _count_pages(self) -> int:
        page_bytes = sum(2 * how.kv_heads * PAGE * how.width * how.dtype.itemsize for how in self._layers)
        affordable = int(self._group.least(self.spec.cache_bytes // page_bytes))
        wanted = -(-self.spec.cache_tokens // PAGE) if self.spec.cache_tokens else affordable
        if not wanted:
            raise UsageError("There is no memory left for a KV cache. Use a larger tp or a narrower dtype.")
        return min(wanted, self.page_table.numel())

    def map_pages(self, batch: Batch) -> None:
        if batch.new_pages:
            entries = torch.tensor(batch.new_pages, pin_memory=self.device.type == "cuda")
            row, column, page = entries.to(self.device, non_blocking=True).unbind(1)
            self.page_table[row, column] = page.int()

    def _logits(self, layout: InputLayout, array: Tensor) -> Tensor:
        given = layout.fields(array, torch.float32)
        tokens = torch.where(given.tokens >= 0, given.tokens, self.latest[given.sequences])
        tiles = given.tiles.view(-1, 2) if layout.prefill else None
        where = (given.positions, given.sequences, self.page_table, tiles)
        step = PagedStep(*where, self.caches, self.spec.context, self._kernel)
        keep = {"logits_to_keep": given.drawn_from} if layout.prefill and self._keeps_logits else {}
        # Given a mask, transformers does not search the positions for packed sequences, which it would do on the host.
        mask = self._unmasked[:, : layout.tokens]
        pieces = self.pieces.running(self.modules, (self._model, "forward"), [attention_function])
        with paged(self._model, step), pieces, wrapped_by(functools.partial(self._resumable, step)):
            out = self._model(
                tokens[None], position_ids=given.positions[None], attention_mask=mask, use_cache=False, **keep
            )
        self._layers = step.seen
        return out.logits[0, given.drawn_from] if layout.prefill and not keep else out.logits[0].contiguous()

    def _resumable(self, step: PagedStep, function: Callable[..., Any]) -> Callable[..., Any]:
        """A break may hold attention, which on a replay must find its layer's cache and the real tokens' places."""
        layer = step.layer

        def resumed(*args: Any, **kwargs: Any) -> Any:
            real = slice(self.real_size)
            own = replace(step, layer=layer, positions=step.positions[real], sequences=step.sequences[real])
            with paged(self._model, own):
                result = function(*args, **kwargs)
            step.layer = max(step.layer, own.layer)
            return result

        return resumed

    def run(self, shape: Shape, inputs: Sequence[Tensor]) -> Tensor:
        layout = InputLayout(shape, self.spec.max_batch)
        logits, given = self._logits(layout, inputs[0]), layout.fields(inputs[0], torch.float32)
        drawn = ops.sample(logits, given.temperature, given.top_k, given.top_p, given.seeds, given.drawn_at)
        # Ranks on unlike processors could round a draw differently, and must never go on with different tokens.
        # An aborted gather gives rubbish, and as an index in the step already launched that would end this rank too.
        if self._group.size > 1:
            drawn = all_gather(drawn)[0].clamp(0, logits.shape[-1] - 1)
        self.latest[given.drawn_for] = drawn
        return logits

    def plainly(self) -> AbstractContextManager[Any]:
        # Tensors hash by identity, and each pass makes its own views of the positions.
        sights = functools.cache(reference.sight_of)
        return override(self, "_kernel", functools.partial(reference.attention, sights=sights))

    def _encode(self, shape: Shape, batch: Batch) -> list[Tensor]:
        layout, self.real_size = InputLayout(shape, self.spec.max_batch), None
        array = torch.empty(layout.size, dtype=torch.int64)
        layout.encode(batch, array.numpy(), layout.fields(array.numpy(), "float32"))
        self.map_pages(batch)
        return [array.to(self.device)]

    def example(self, shape: Shape) -> list[Tensor]:
        return self._encode(shape, Batch())

    def probe(self, shape: Shape, permute: bool = True) -> list[Tensor]:
        """Sequences of several lengths over a made-up cache. No request is in flight, so every page is free."""
        layout, chance, context = self.layouts[shape], random.Random(0), self._context_page
        lengths = [layout.tokens // 2, layout.tokens // 3, 1, 1] if layout.prefill else [1] * layout.tokens
        batch, limit = Batch(), min(self.spec.context, self.pages * PAGE)
        for row, wanted in enumerate(lengths[: min(self.spec.max_batch, layout.tokens)]):
            length = min(max(wanted, 1), limit)
            start = min(chance.randrange(PAGE // 2, PAGE + PAGE // 4), limit - length)
            columns, first = range(-(-(start + length) // PAGE)), len(batch.new_pages)
            if first + len(columns) <= self.pages:
                batch.new_pages += [(row, column, first + column) for column in columns]
                batch.chunks.append(Chunk(self._made_up(start + length, chance), row, start, length, True))
        for cache, page in zip(self.caches or (), context, strict=True):
            cache[:, : len(batch.new_pages)] = page
        inputs = self._encode(shape, batch)
        if layout.prefill:  # A decode step also gives logits for its padding, and those are compared too.
            self.real_size = sum(chunk.length for chunk in batch.chunks)
        return inputs

    @functools.cached_property
    def _context_page(self) -> list[Tensor]:
        """One page of each layer's real keys and values. Over noise, a trained model magnifies every rounding error."""
        shape, length = self._first_prefill, min(PAGE, self.spec.context, self.layouts[self._first_prefill].tokens)
        batch = Batch([Chunk(self._made_up(length, random.Random(2)), 0, 0, length, False)], [(0, 0, 0)])
        with self.plainly():
            self._logits(self.layouts[shape], *self._encode(shape, batch))
        return [cache[:, :1, :, torch.arange(PAGE) % length] for cache in self.caches or ()]

    def _made_up(self, length: int, chance: random.Random) -> Generation:
        tokens = chance.choices(range(self._model.config.get_text_config().vocab_size), k=length)  # type: ignore[union-attr, operator]
        return Generation(Prompt(0, tuple(tokens), 1), tokens)

    def admit(self, shape: Shape, restore: Callable[[], None]) -> None:
        """Check the paged model against the model as `transformers` runs it: whole, and alone in its batch.

        A layer that mixes tokens outside attention, or that counts positions for itself, fails here.
        """
        shape = self._first_prefill
        length, chance = min(8, self.spec.context, self.layouts[shape].tokens), random.Random(1)
        sequence, other = self._made_up(length, chance), self._made_up(length, chance)
        ids = torch.tensor([sequence.tokens], device=self.device)

        def stock() -> list[Tensor]:
            with attention_of(self._model, "eager"):
                return [self._model(ids, use_cache=False).logits[:, -1]]

        check_plan(self._shard, self._group, stock, restore)
        expected = stock()
        for start, stop in ((0, length // 2), (length // 2, length)):
            batch = Batch([Chunk(sequence, 0, start, stop - start, True)] if stop else [], [(0, 0, 0)])
            if self.spec.max_batch > 1 and self.pages > 1 and 2 * length <= self.layouts[shape].tokens:
                batch.chunks.insert(0, Chunk(other, 1, 0, length, False))
                batch.new_pages.append((1, 0, 1))
            with self.plainly():
                logits = self._logits(self.layouts[shape], *self._encode(shape, batch))[:1]
        error = distance([logits], expected)
        if not Judge(self._group).accepts(error, expected, stock):
            raise unsupported(f"all that it does: paged, its logits are off by {error:.2g}")
