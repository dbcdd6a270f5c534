"""The operators of one rehearsal, with the lines that called them. It keeps types and shapes, and no value."""

import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor

from .. import compat
from ..patching import override
from ..protocol.errors import is_model_file
from ..protocol.operators import comparable
from ..protocol.votes import Collective
from .about import describe
from .last_line import code_at

_SHARDING = "/orchestrator_workers/parallel/shard.py"


class OperatorLog:
    def __init__(self, modules: Mapping[str, Any], calls: Sequence[Collective]) -> None:
        """`calls` is the list that the rank's collectives are being added to."""
        self._names, self._calls = {id(module): name for name, module in modules.items()}, calls
        self._sites: dict[tuple[str, str, tuple[int, ...], bool], int] = {}
        self._operators: list[tuple[str, int, str, int]] = []
        self._collectives: list[tuple[str, int]] = []
        self._breaks: list[tuple[str, int]] = []
        self._hazards: list[tuple[str, str]] = []
        self._inside = self._complete = False
        self._captured, self._listing = 0, True

    def operator(self, op: Any, arguments: Sequence[Any]) -> None:
        """Before it runs, so that one which fails is listed too."""
        if not self._listing or op.namespace == "profiler":
            return
        self._note_collectives()
        self._captured += not self._inside
        tensors = (value for value in arguments if isinstance(value, Tensor) and not value.is_nested)
        given = ", ".join(map(describe, tensors))
        self._operators.append((str(op), self._site(), given, len(self._breaks) if self._inside else 0))

    def aside(self) -> AbstractContextManager[None]:
        """For the engine's own operators."""
        return override(self, "_listing", False)

    @contextmanager
    def in_break(self, name: str) -> Iterator[None]:
        if not self._inside:
            self._breaks.append((name, self._captured))
        with override(self, "_inside", True), override(self, "_listing", True):
            yield

    def finish(self, hazards: Sequence[tuple[str, str]]) -> None:
        """The step has returned. Each hazard is what a graph cannot repeat, and where."""
        self._note_collectives()
        self._hazards, self._complete = list(dict.fromkeys(hazards)), True

    def _note_collectives(self) -> None:
        """A collective belongs to the operator that ran last."""
        for call in self._calls[len(self._collectives) :] if self._operators and not self._complete else ():
            self._collectives.append((call.signature, self._operators[-1][1]))

    def _site(self) -> int:
        where, module, lines, by_plan = "", None, [], False
        frame: Any = sys._getframe()
        while frame and not frame.f_code.co_filename.endswith("/orchestrator_workers/capture/engine.py"):
            file = frame.f_code.co_filename
            if is_model_file(file):
                where = where or f"{file}:{frame.f_lineno}"
                lines.append(frame.f_lineno)
            elif module is None and frame.f_code is compat.MODULE_CALL:
                module = self._names.get(id(frame.f_locals["self"]))
            elif not where and file.endswith(_SHARDING):
                by_plan = True
            frame = frame.f_back
        return self._sites.setdefault((where, module or "", tuple(reversed(lines)), by_plan), len(self._sites))

    def document(self) -> dict[str, Any]:
        self._note_collectives()
        code = {where: code_at(where) for where in {site[0] for site in self._sites}}
        return {
            "complete": self._complete,
            "sites": [
                {"where": where, "code": code[where], "module": module, "lines": lines, "by_plan": by_plan}
                for where, module, lines, by_plan in self._sites
            ],
            "operators": [
                {"name": name, "site": site, "given": given} | ({"in_break": number} if number else {})
                for name, site, given, number in self._operators
            ],
            "collectives": [{"name": name, "site": site} for name, site in self._collectives],
            "breaks": [{"name": name, "operators_before": count} for name, count in self._breaks],
            "hazards": [{"what": what, "where": where, "code": code_at(where)} for what, where in self._hazards],
        }


def summary(document: Mapping[str, Any]) -> dict[str, Any]:
    """With this in the events, a reader opens a bucket's file only where ranks differ."""

    def digest(kind: str, uneven: bool) -> str:
        return f"{zlib.crc32(repr([key for key, _ in comparable(document, kind, uneven)]).encode()):08x}"

    return {
        "complete": document["complete"],
        "captured_operators": sum("in_break" not in entry for entry in document["operators"]),
        "collectives": len(document["collectives"]),
        "breaks": document["breaks"],
        "digests": [digest("collectives", False), digest("operators", False), digest("operators", True)],
    }
