"""Turns what happens on a rank into the records of its dump."""

import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..patching import override
from ..protocol import tree
from ..protocol.errors import Fault, OrchestratorError, first_line
from ..protocol.messages import ModuleSpec
from ..protocol.records import ABOUT, Document, Event, Output, Record, Text
from ..protocol.redaction import without_secrets, without_values, words_of
from ..protocol.votes import Collective, Objection, Order, Phase, Shape, Vote, spell
from . import about
from .last_line import Tracer, code_at
from .operators import OperatorLog, summary


class _Current(threading.local):
    journal: "Journal | None" = None


_current = _Current()


def current() -> "Journal | None":
    """The journal of the bucket that this thread is working on, if dumps are on."""
    return _current.journal


def unfollowed() -> AbstractContextManager[None]:
    """For runs that are timed, or many. The model's line is then only sampled."""
    return _current.journal.following(False) if _current.journal else nullcontext()


class Journal:
    def __init__(self, send: Callable[[Record], None], tracer: Tracer | None = None) -> None:
        self._send, self._tracer = send, tracer
        self._context: dict[str, Any] = {}
        self._private_words: set[str] = set()
        self._stem, self._texts = "", 0
        self._unclaimed: OperatorLog | None = None

    def event(self, kind: str, **fields: Any) -> None:
        self._send(Event(kind, self._context | fields))

    def describe(self, **fields: Any) -> None:
        self._send(Document(ABOUT, fields))

    def output(self, text: str) -> None:
        self._send(Output(without_values(text, self._private_words)))

    def defined(self, program: int, spec: ModuleSpec, example: Any) -> None:
        """No word of the example's strings will be written."""
        self._private_words |= _words_in(tree.flatten(example and example.named)[0])
        settings = {name: getattr(spec, name) for name in ("compile", "fuse", "split_at", "state", "eager_segments")}
        self.event("defined", program=program, method=spec.method, settings=settings)

    def following(self, on: bool = True) -> AbstractContextManager[None]:
        return self._tracer.following(on) if self._tracer else nullcontext()

    @contextmanager
    def span(self, name: str, **context: Any) -> Iterator[None]:
        """The beginning is sent at once, so that it is known of a rank that never gets to the end."""
        start = time.perf_counter()
        with override(self, "_context", self._context | {"name": name} | context):
            self.event("begin")
            try:
                yield
            finally:
                if not isinstance(sys.exception(), SystemExit):  # An open span tells what the process ended in.
                    self.event("end", took_s=round(time.perf_counter() - start, 6))

    def phase(self, order: Order) -> AbstractContextManager[None]:
        return self.span(order.phase.value, program=order.program, attempt=order.attempt)

    @contextmanager
    def bucket(self, order: Order, shape: Shape, modules: Any, calls: Sequence[Collective]) -> Iterator[None]:
        plan, self._stem, self._texts = order.plans[shape], _stem(order, shape), 0
        log = self._unclaimed = OperatorLog(modules, calls) if order.phase is Phase.REHEARSE else None
        with self.span(order.phase.value, bucket=spell(shape)), override(_current, "journal", self):
            try:
                with self.following():
                    yield
            finally:
                if log:
                    document, file = log.document(), f"{self._stem}.json"
                    how = {"mode": plan.mode, "optimised": plan.optimised, "shape": dict(shape)}
                    self._send(Document(file, self._context | how | document))
                    self.event("rehearsed", file=file, **how, **summary(document))

    def claim_operators(self) -> OperatorLog | None:
        """Only the first run of a rehearsal is listed."""
        log, self._unclaimed = self._unclaimed, None
        return log

    def keep(self, suffix: str, text: str) -> None:
        """A file about the present bucket."""
        self._texts += 1
        name = f"{self._stem}.{self._context['name'].replace(' ', '-')}-{self._texts}.{suffix}"
        self._send(Text(name, without_secrets(text)))
        self.event("file", file=name)

    def voted(self, order: Order, vote: Vote, device: torch.device) -> None:
        for shape, found in vote.findings.items() if order.phase is Phase.VERIFY else ():
            if shape not in vote.objections and order.plans[shape].mode != "eager":
                names = ("error", "memory_bytes", "segments", "replay_s", "eager_s")
                figures = {name: value if math.isfinite(value := getattr(found, name)) else None for name in names}
                self._send(Document(f"{_stem(order, shape)}.json", figures))
                self.event("verified", bucket=spell(shape), **figures)
        if order.phase is Phase.COMMIT:
            self.event("committed", modes={spell(shape): plan.mode for shape, plan in order.plans.items()})
        against, yes = list(map(spell, vote.objections)), not (vote.objections or vote.unhealthy)
        self.event("vote", yes=yes, against=against, memory_bytes=about.memory_bytes(device))

    def objected(self, error: Exception, objection: Objection, shape: Shape) -> None:
        if objection.marked:  # The model asked for a break, so nothing has failed.
            self.event("marked", bucket=spell(shape), summary=without_secrets(objection.fault.summary))
        else:
            flags = {"certain": objection.certain, "mismatch": objection.mismatch}
            self.failed(error, objection.fault, bucket=spell(shape), **flags)

    def failed(
        self, error: BaseException, fault: Fault, serving: bool = False, request: Any = None, **more: Any
    ) -> None:
        """`fault.detail` holds the messages as they were raised, so the traceback is written anew."""
        words = self._private_words | _words_in(tree.flatten(request)[0])

        def message(error: BaseException) -> str:
            if isinstance(error, OrchestratorError) and not error.__context__ and _raised_by_us(error):
                return without_secrets(str(error))
            return f"{type(error).__name__}: {without_values(str(error), words, serving)}"

        chain: list[BaseException] = []
        link: BaseException | None = error
        while link is not None and link not in chain:
            chain.append(link)
            link = link.__cause__ or link.__context__
        parts = (
            f"Traceback (most recent call last):\n{without_secrets(''.join(traceback.format_tb(link.__traceback__)))}"
            + message(link)
            for link in reversed(chain)
        )
        self.event(
            "fault",
            **({"name": "serve"} if serving else {}),
            summary=first_line(Exception(message(error))),
            where=fault.where,
            code=code_at(fault.where),
            waited=fault.secondhand,
            **more,
            traceback="\n\nwhich led to:\n\n".join(parts),
            stacks=_stacks(),
        )


def _stem(order: Order, shape: Shape) -> str:
    """Dimensions are named by users, so their names stay out of file names."""
    return f"program{order.program}-attempt{order.attempt}-bucket{sorted(order.plans).index(shape)}"


def _raised_by_us(error: BaseException) -> bool:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(files) and "/orchestrator_workers/" in files[-1]


def _words_in(spec: tree.Spec) -> set[str]:
    if spec[0] == "plain":
        return words_of(spec[1] if spec[2] is str else repr(spec[1])[1:]) if spec[2] in (str, bytes) else set()
    return set() if spec[0] == "opaque" else set().union(*map(_words_in, spec[2:]))


def _stacks() -> str:
    """Without the lines' text: in the user's own process it could be a call with a prompt in it."""
    names: Mapping[int | None, str] = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(thread, thread)} (most recent call first):\n"
        + "".join(
            f'  File "{f.f_code.co_filename}", line {n} in {f.f_code.co_name}\n' for f, n in traceback.walk_stack(top)
        )
        for thread, top in sys._current_frames().items()
    )
