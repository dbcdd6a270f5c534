"""The controller's record of one program: what its ranks have committed, and how it has been used."""

import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from orchestrator_workers.protocol.errors import CaptureWarning
from orchestrator_workers.protocol.messages import DecoderSpec, Defined, ModuleSpec
from orchestrator_workers.protocol.votes import Findings, Shape, spell

from .ladder import Policy, Standing, top
from .transaction import Transaction, union


@dataclass(frozen=True)
class Bucket:
    shape: dict[str, int]
    mode: str
    """"full", "breakable" or "eager"."""
    reason: str | None
    """Why it is not "full"."""
    optimised: bool
    """It uses fused kernels or compiled pieces."""
    segments: int
    breaks: tuple[str, ...]
    error: float
    """Of the replay against eager, relative to the size of the result."""
    speedup: float | None
    memory_bytes: int
    pads: tuple[str, ...]
    """The dimensions in which it also serves smaller calls."""
    hits: int


@dataclass(eq=False)
class Captured:
    key: int
    spec: ModuleSpec | DecoderSpec
    policy: Policy
    defined: Defined = field(default_factory=lambda: Defined((), False))
    committed: dict[Shape, tuple[Standing, Findings]] = field(default_factory=dict)
    """Replaced, never changed, so that any thread may read it. It outlives a reset, as a guide to the next capture."""
    held: bool = False
    """The ranks hold these graphs now."""
    outdated: bool = False
    """The model has changed since `committed` was found."""
    start_from: dict[Shape, Standing] | None = None
    has_graphs: bool = False
    stateful: bool = False
    reads: frozenset[int] | None = None
    writes: frozenset[int] | None = frozenset()
    hits: Counter[Shape] = field(default_factory=Counter)
    _warning: str | None = None
    _drops: int = 0
    _eager_calls_left: int = 0

    def first_standings(self) -> dict[Shape, Standing]:
        return self.start_from or dict.fromkeys(self.defined.buckets, top(self.policy, self.defined.optimisable))

    def commit(self, done: Transaction) -> None:
        before = {shape: standing.plan for shape, (standing, _) in self.committed.items()}
        self.committed = {shape: (standing, done.findings[shape]) for shape, standing in done.standings.items()}
        self.held, self.outdated, self.start_from = True, False, None
        self.has_graphs = any(standing.plan.mode != "eager" for standing in done.standings.values())
        self.stateful |= any(found.stateful for found in done.findings.values())
        self.reads = union(found.reads for found in done.findings.values())
        self.writes = union([self.writes, *(found.writes for found in done.findings.values())])
        lines: dict[str, list[str]] = {}
        for shape, standing in done.standings.items():
            if not standing.asked_for and before.get(shape) != standing.plan:
                how = "without fused or compiled kernels" if standing.plan.mode == "full" else standing.plan.mode
                lines.setdefault(f"{how}, because {standing.reason}", []).append(spell(shape))
        self._warning = "\n".join(f"[{'; '.join(shapes)}] runs {why}" for why, shapes in lines.items()) or None

    def depends_on_state(self, programs: Iterable["Captured"]) -> bool:
        """Whether it has state, or may read what one of these programs writes."""
        written = [other.writes for other in programs if other.stateful]
        return self.stateful or any(own is None or self.reads is None or own & self.reads for own in written)

    def explain(self, reason: str) -> None:
        """Say why the caller's side made every bucket eager."""
        self.committed = {shape: (replace(s, reason=reason), found) for shape, (s, found) in self.committed.items()}
        self.start_from = {shape: standing for shape, (standing, _) in self.committed.items()}
        self._warning = f"The step runs eager, because {reason}"

    def went_stale(self) -> None:
        """A model that keeps changing would be captured on every call, so later captures wait longer and longer."""
        self.outdated = self.has_graphs
        if self.held and self.has_graphs:
            self._drops += 1
            self.held, self._eager_calls_left = False, 0 if self._drops <= 8 else 2 ** min(self._drops - 6, 12)

    def wants_capture(self) -> bool:
        return not self.held and not self._eager_calls_left

    def note_call(self) -> None:
        if self.held and self._drops and self.hits.total() % 256 == 255:
            self._drops -= 1
        self._eager_calls_left = max(0, self._eager_calls_left - 1)

    def warn(self, stacklevel: int) -> None:
        """Once for each capture, from the user's own thread."""
        if self._warning:
            warning, self._warning = self._warning, None
            warnings.warn(warning, CaptureWarning, stacklevel + 1)

    def buckets(self) -> list[Bucket]:
        return [
            Bucket(
                dict(shape),
                standing.plan.mode,
                None if standing.plan.mode == "full" else standing.reason,
                standing.plan.optimised,
                found.segments,
                found.breaks,
                found.error,
                found.eager_s / found.replay_s if found.replay_s else None,
                found.memory_bytes,
                tuple(sorted(found.paddable)),
                self.hits[shape],
            )
            for shape, (standing, found) in (self.committed.items() if self.held else ())
        ]
