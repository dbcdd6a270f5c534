"""What a bucket steps down to after ranks object to its plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator_workers.protocol.errors import Fault, UsageError
from orchestrator_workers.protocol.votes import Objection, Plan

MODES = ("auto", "full", "breakable", "eager")


@dataclass(frozen=True)
class Policy:
    mode: str = "auto"
    strict: bool = False

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise UsageError(f"mode must be one of {', '.join(MODES)}, not {self.mode!r}.")


@dataclass(frozen=True)
class Standing:
    """Where one bucket is on the ladder, and why."""

    plan: Plan
    reason: str | None = None
    asked_for: bool = True
    """The user's options or marked breaks put it here, so there is nothing to warn of."""
    retried: bool = False


def top(policy: Policy, optimisable: bool) -> Standing:
    if policy.mode in ("auto", "full"):
        return Standing(Plan("full", optimisable))
    return Standing(Plan(policy.mode, optimisable and policy.mode != "eager"), f'mode="{policy.mode}" was asked for')


def culprit(objections: Sequence[Objection]) -> Fault:
    return min(objections, key=lambda objection: (not objection.fault.usage, objection.marked)).fault


def step_down(standing: Standing, objections: Sequence[Objection], policy: Policy) -> Standing | None:
    """Retry, then without fusions, then breakable, then eager. None when there is nothing left to try."""
    plan, fault = standing.plan, culprit(objections)
    breaks = plan.breaks.union(*(objection.breaks for objection in objections))
    certain = [objection for objection in objections if objection.certain and not objection.marked]
    avoidable = policy.mode != "full" and all(objection.breaks - plan.breaks for objection in certain)
    breakable = Plan("breakable", plan.optimised, breaks)

    def to(lower: Plan, asked_for: bool = False) -> Standing:
        return Standing(lower, str(fault), asked_for and standing.asked_for, standing.retried)

    if fault.usage:
        return None
    if policy.mode == "auto" and all(objection.marked for objection in objections):
        return to(breakable, asked_for=True)
    if policy.mode == "breakable" and avoidable and len(certain) == len(objections):
        return to(breakable, asked_for=True)
    if policy.strict:
        return None
    if any(objection.certain for objection in objections) and plan.mode != "eager":
        return to(breakable if avoidable else Plan("eager"))
    if not standing.retried:
        return replace(standing, retried=True)
    if plan.optimised:
        return to(replace(plan, optimised=False))
    if plan.mode == "full" and policy.mode != "full":
        return to(breakable)
    return None if plan.mode == "eager" else to(Plan("eager"))
