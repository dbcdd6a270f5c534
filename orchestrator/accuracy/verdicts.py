"""What the evaluate command concludes of each path, and how it says so."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from ..output import show
from .gates import Check
from .paths import RunPath


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    NO_REFERENCE = "no reference"
    ABOVE_MINIMUM = "no reference, above the minimum"
    RECORDED = "recorded as the reference"


@dataclass(frozen=True)
class Verdict:
    path: RunPath
    status: Status
    checks: Sequence[Check] = ()
    notes: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        rows = [(check.name, check.text + " <- FAILED" * check.failed) for check in self.checks]
        lines = [f"  {name:<11} {text}" for name, text in (*rows, *self.notes.items())]
        return "\n".join([f"{self.path}: {self.status}", *lines])


def report(verdicts: Sequence[Verdict], as_json: bool) -> int:
    """Returns the exit code."""
    rows = [
        {"path": verdict.path.name, "dtype": verdict.path.dtype, "status": verdict.status.lower(), **verdict.notes}
        | {check.name.replace(" ", "_"): {"failed": check.failed, **check.figures} for check in verdict.checks}
        for verdict in verdicts
    ]
    show(json.dumps(rows, indent=2) if as_json else "\n\n".join(map(str, verdicts)))
    statuses = {verdict.status for verdict in verdicts}
    return 1 if Status.FAILED in statuses else 3 if Status.NO_REFERENCE in statuses else 0
