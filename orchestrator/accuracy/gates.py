"""The tests that a path must pass. Scores are in points, from 0 to 100."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from orchestrator_workers.protocol.errors import UsageError

from .results import Result

DIVERGENCE_FACTOR = 4
"""How many times the divergence that rounding alone causes a path may have."""


@dataclass(frozen=True)
class Check:
    name: str
    failed: bool
    text: str
    figures: dict[str, float | None]


def paired_p_value(lost: int, gained: int) -> float:
    """McNemar's exact test, one-sided: the chance of so few gains if each changed item were a coin toss."""
    ways = total = 1
    for count in range(gained):
        ways = ways * (lost + gained - count) // (count + 1)
        total += ways
    return total / 2 ** (lost + gained)


@dataclass(frozen=True, kw_only=True)
class Gates:
    alpha: float = 0.05
    beta: float = 0.2
    sigma: float = 50
    min_accuracy: float | None = None
    """A fraction."""
    paths: int = 1
    """The paired tests share `alpha`, so that more paths bring no more false alarms."""

    def __post_init__(self) -> None:
        for name in (name for name in ("alpha", "beta") if not 0 < getattr(self, name) <= 0.5):
            raise UsageError(f"--{name} must be above 0 and at most 0.5, not {getattr(self, name)}.")
        if not 0 < self.sigma < math.inf:
            raise UsageError(f"--sigma must be a positive number of points, not {self.sigma}.")
        if self.min_accuracy is not None and not 0 <= self.min_accuracy <= 1:
            raise UsageError(f"--min-accuracy is a fraction, such as 0.80, not {self.min_accuracy}.")

    def _margin(self, chance: float, n: int) -> float:
        return NormalDist().inv_cdf(chance) * math.sqrt(2 * self.sigma**2 / n)

    def threshold(self, reference: float, n: int) -> float:
        return reference + self._margin(self.alpha, n)

    def detectable_drop(self, n: int) -> float:
        return -self._margin(self.alpha, n) - self._margin(self.beta, n)

    def check(self, results: Sequence[Result], baseline: Sequence[Result], reference: float | None) -> list[Check]:
        checks = [self._paired(results, baseline), _agreement(results), _divergence(results)]
        checks.append(self._reference(score(results), reference, len(results)))
        if self.min_accuracy is not None:
            reached = sum(result.correct for result in results) / len(results)
            text = f"{reached:.3f}, and at least {self.min_accuracy:g} is needed"
            checks.append(Check("minimum", reached < self.min_accuracy, text, {"minimum": self.min_accuracy}))
        return checks

    def _paired(self, results: Sequence[Result], baseline: Sequence[Result]) -> Check:
        changes = [own.correct - other.correct for own, other in zip(results, baseline, strict=True)]
        lost, gained = changes.count(-1), changes.count(1)
        p, limit = paired_p_value(lost, gained), self.alpha / self.paths
        text = (
            f"{score(results):.2f} on {len(results)} items, and {score(baseline):.2f} for the baseline: "
            f"{lost} lost, {gained} gained, p = {p:.2g} (fails below {limit:.2g})"
        )
        figures = {"score": score(results), "baseline": score(baseline), "lost": lost, "gained": gained, "p": p}
        return Check("accuracy", p < limit, text, {**figures, "n": len(results)})

    def _reference(self, reached: float, reference: float | None, n: int) -> Check:
        threshold, drop = None if reference is None else self.threshold(reference, n), self.detectable_drop(n)
        text = "none" if reference is None else f"{reference:.2f}, so the threshold is {threshold:.3f}"
        text += f"; the smallest drop that {n} items detect {1 - self.beta:.0%} of the time is {drop:.2f} points"
        text += ", so this gate needs more items" * (drop > (100 if reference is None else reference))
        figures = {"reference": reference, "threshold": threshold, "detectable_drop": drop}
        return Check("reference", threshold is not None and reached < threshold, text, figures)


def score(results: Sequence[Result]) -> float:
    return 100 * sum(result.correct for result in results) / len(results)


def _agreement(results: Sequence[Result]) -> Check:
    tokens, flips = sum(result.tokens for result in results), sum(result.flips for result in results)
    # Flips grow with the size of an error, and divergence with its square. They are few, so the count is itself noisy.
    rounding = sum(result.rounding_flips for result in results)
    allowed = int(math.sqrt(DIVERGENCE_FACTOR) * rounding + 4 * math.sqrt(rounding + 1))
    agreement, limit = 1 - flips / tokens, max(0, 1 - allowed / tokens)
    text = f"{agreement:.2%} of {tokens:,} tokens agree (fails below {limit:.2%})"
    return Check("top token", flips > allowed, text, {"agreement": agreement, "limit": limit, "tokens": tokens})


def _divergence(results: Sequence[Result]) -> Check:
    tokens = sum(result.tokens for result in results)
    mean = sum(result.divergence for result in results) / tokens
    limit = DIVERGENCE_FACTOR * sum(result.rounding_divergence for result in results) / tokens
    text = f"{mean:.2g} nats a token (fails above {limit:.2g})"
    return Check("divergence", mean > limit, text, {"mean": mean, "limit": limit})
