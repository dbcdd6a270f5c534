"""Refuses ranks that run other code, or another model, than the rest. It acts before their first collective."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from orchestrator_workers import fingerprint, releases
from orchestrator_workers.fingerprint import Fingerprint, Identify
from orchestrator_workers.protocol.errors import RankError
from orchestrator_workers.protocol.messages import Source

from .connection import Connection
from .tables import table

CONTROLLER = "controller"


def mismatch(own: Fingerprint, others: Mapping[str, Fingerprint]) -> RankError | None:
    """The controller may have another build of torch, such as one without CUDA, but no other release."""
    builds = Counter(other.get("torch") for other in others.values())

    def differing(other: Fingerprint) -> list[str]:
        names = [name for name in own if own[name].partition("+")[0] != other.get(name, "").partition("+")[0]]
        return names or ["torch build"] * (other.get("torch") != builds.most_common(1)[0][0])

    odd = {name: fields for name, other in others.items() if (fields := differing(other))}
    if not odd:
        return None
    # A rank of the wrong release may also make the right build look rare.
    first = min(odd, key=lambda name: odd[name] == ["torch build"])
    rows = [[name, *(other.get(field, "") for field in own)] for name, other in {CONTROLLER: own, **others}.items()]
    return RankError(
        f"{first} is refused: it differs in {' and '.join(odd[first])}. Every node needs the same packages and model.\n"
        + table(["", *own], rows),
        first,
    )


class Guard:
    def __init__(self, source: Source) -> None:
        self._source, self._own = source, fingerprint.take(source)
        self._admitted: dict[str, Fingerprint] = {}
        releases.require_torch(self._own["torch"])

    def weights_updated(self) -> None:
        """The update may have been saved over the model's folder, which a new rank then loads."""
        self._own = fingerprint.take(self._source)
        self._admitted = {name: self._own | {"torch": known["torch"]} for name, known in self._admitted.items()}

    async def admit(self, fresh: Sequence[Connection], ask: Callable[..., Awaitable[list[Any]]]) -> None:
        answers = dict(zip((c.name for c in fresh), await ask(Identify(self._source), fresh), strict=True))
        if error := mismatch(self._own, self._admitted | answers):
            for connection in fresh:
                connection.refuse(error)
            raise error
        self._admitted |= answers
