"""The journal of a rank in a process of its own, which also covers the commands around a capture."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..protocol import messages as m
from ..protocol import wire
from ..protocol.errors import Fault
from ..protocol.records import Record
from ..protocol.votes import Order
from .journal import Journal
from .last_line import Tracer
from .output import copied_to

_UNTIMED = (Order, m.Drop, m.Measure, m.Describe, m.Seed)
"""The engine times the first two itself."""


def _name(command: Any) -> str:
    return (
        command.phase.value
        if isinstance(command, Order)
        else re.sub(r"\B(?=[A-Z])", " ", type(command).__name__).lower()
    )


class CommandJournal(Journal):
    def __init__(self, send: Callable[[Record], None]) -> None:
        self.tracer = Tracer()
        super().__init__(send, self.tracer)

    @contextmanager
    def command(self, command: Any) -> Iterator[None]:
        """A call leaves no record unless it fails: it may print a request, and a server makes calls without end."""
        with ExitStack() as stack:
            if not isinstance(command, m.Call):
                stack.enter_context(copied_to(self.output))
                if not isinstance(command, _UNTIMED):
                    stack.enter_context(self.span(_name(command)))
            if isinstance(command, m.Define):
                self._defining(command.program, command.spec)
            if isinstance(command, (m.Call, m.Apply, m.Define)):
                stack.enter_context(self.following())
            yield

    def _defining(self, program: int, spec: m.ModuleSpec | m.DecoderSpec) -> None:
        if isinstance(spec, m.ModuleSpec):
            self.defined(program, spec, _opened(spec.example))
        else:
            self.event("defined", program=program, method="generate", settings=vars(spec))

    def command_failed(self, command: Any, error: Exception, fault: Fault) -> None:
        if isinstance(command, m.Call):
            self.failed(error, fault, serving=True, request=_opened(command.payload or b""), program=command.program)
        else:
            self.failed(error, fault, name=_name(command))


def _opened(payload: bytes) -> Any:
    with suppress(Exception):  # The command itself reports that.
        return wire.loads(payload)
