"""What `Orchestrator.report()` returns."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator_workers.protocol.votes import spell

from .captured import Bucket


@dataclass(frozen=True)
class RankReport:
    name: str
    pid: int
    device: str
    graphs: int
    buckets: list[str]
    """Each committed bucket and its mode, as the rank itself lists them."""
    capture_s: float
    memory_bytes: int
    """Reserved on the GPU, or resident on the CPU."""
    weight_bytes: int
    address: str = "127.0.0.1"
    """Of the machine that it runs on."""


@dataclass(frozen=True)
class StepReport:
    name: str
    buckets: list[Bucket]
    misses: dict[str, int]
    """Calls that ran eagerly, by reason."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        header = (self.name, "mode", "segments", "error", "speed-up", "memory", "hits")
        notes = [f"{spell(tuple(b.shape.items()))} is {b.mode}: {b.reason}" for b in self.buckets if b.reason]
        notes += dict.fromkeys(f"break: {name}" for bucket in self.buckets for name in bucket.breaks)
        notes += [f"{count} ran eagerly: {reason}" for reason, count in self.misses.items()]
        return "\n\n".join(filter(None, [_table(header, map(_bucket_row, self.buckets)), "\n".join(notes)]))

    __repr__ = __str__


@dataclass(frozen=True)
class GenerationReport:
    tokens: int
    seconds: float
    """During which a request was in flight."""
    tokens_per_second: float
    steps: int
    replayed_share: float


@dataclass(frozen=True)
class Report:
    ranks: list[RankReport]
    steps: list[StepReport]
    generation: GenerationReport | None
    failures: list[str]
    """The latest faults that broke a replica."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        spread = len({rank.address for rank in self.ranks}) > 1
        rows = [
            (r.name, r.device + f" on {r.address}" * spread, r.graphs, f"{r.capture_s:.1f} s", _size(r.memory_bytes))
            for r in self.ranks
        ]
        parts = [_table(("rank", "device", "graphs", "capture time", "memory"), rows)]
        for name in dict.fromkeys(step.name for step in self.steps):  # The steps of one method share a table.
            steps = [step for step in self.steps if step.name == name]
            misses = sum((Counter(step.misses) for step in steps), Counter[str]())
            parts.append(str(StepReport(name, [bucket for step in steps for bucket in step.buckets], misses)))
        parts += [f"failure: {failure}" for failure in self.failures]
        if done := self.generation:
            parts.append(
                f"{done.tokens} tokens in {done.seconds:.2f} s: {done.tokens_per_second:.1f} tokens per second; "
                f"{done.replayed_share:.0%} of {done.steps} steps replayed"
            )
        return "\n\n".join(parts)

    __repr__ = __str__


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:,.1f} MiB"


def _bucket_row(bucket: Bucket) -> tuple[Any, ...]:
    speedup = f"{bucket.speedup:.1f}x" if bucket.speedup else "-"
    shape = spell(tuple(bucket.shape.items()))
    return shape, bucket.mode, bucket.segments, f"{bucket.error:.1e}", speedup, _size(bucket.memory_bytes), bucket.hits


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    table = Table(box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="left" if index < 2 else "right")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console(width=200, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    return captured.get().rstrip()
