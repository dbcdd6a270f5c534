"""The outcome of one check."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator_workers.protocol.errors import first_line

OK, SKIPPED, WARNING, PROBLEM = "ok", "skipped", "warning", "problem"


@dataclass(frozen=True)
class Check:
    name: str
    state: str
    found: str
    advice: str = ""
    """What to do about a warning or a problem."""


def attempt(name: str, advice: str, check: Callable[[], Check | str]) -> Check:
    """Words alone mean that all is well. A broken installation can raise anything, and then `advice` applies."""
    try:
        outcome = check()
    except Exception as error:
        return Check(name, PROBLEM, f"{type(error).__name__}: {first_line(error)}", advice)
    return outcome if isinstance(outcome, Check) else Check(name, OK, outcome)
