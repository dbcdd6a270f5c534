"""Runs calls: from a committed graph where one fits, and otherwise eagerly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..protocol import tree
from ..protocol.errors import OrchestratorError, PeerFailed
from ..protocol.votes import Plan, Shape
from .bucket import Bucket
from .cpu import Diverged
from .engine import Engine
from .runner import call_planned

DIVERGED = "a break gave another shape or value than it was captured with"


def replay_or_run(
    engine: Engine, key: int, shape: Shape, tensors: Sequence[Tensor], copy: bool = False
) -> tuple[Any, str | None]:
    """The result, and why it was not replayed if it was not. Without `copy` it is good until the next replay."""
    bucket = engine.buckets.get(key, {}).get(shape)
    if bucket is None or bucket.graph is None:
        miss = "the bucket is eager" if bucket else "its graph is being captured again"
    elif not (cut := bucket.cut_for(tensors)).fits:
        miss = "eager refused this size during the capture"
    elif bucket.written_inputs and len({tensor.untyped_storage() for tensor in tensors}) < len(tensors):
        miss = "it writes to an argument, and two arguments share memory"
    else:
        results = bucket.call(tensors, 0, cut) if bucket.plan.mode == "full" else _replay(engine, bucket, tensors)
        if results is not None:
            return tree.unflatten(bucket.spec, [result.clone() for result in results] if copy else results), None
        miss = DIVERGED
    program, inputs = engine.programs[key], tree.on_device(list(tensors), engine.device)
    with engine.group.checked([]):
        result = call_planned(program, shape, Plan("eager"), inputs)
    for tensor, moved in zip(tensors, inputs, strict=True):
        if moved is not tensor and not torch.equal(moved.to(tensor.device), tensor):
            tensor.copy_(moved)
    return result, miss


def _replay(engine: Engine, bucket: Bucket, tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """For a graph with breaks. None if every rank may start again eagerly."""
    group, errors = engine.group, list[Exception]()
    # A branch that no rehearsal took may write to the model, and running it again would write twice.
    versions = list(map(compat.version, bucket.keep_alive.tensors))

    def call() -> list[list[Tensor]]:
        try:
            return [bucket.call(tensors)]
        except Exception as error:
            errors.append(error)
            raise

    # Breaks run the model's Python, which can fail on one rank alone. Announcements keep the others out of collectives.
    with group.checked([]):
        if results := group.attempt(call):
            return results[0]
        if not group.everyone(all(isinstance(error, (Diverged, PeerFailed)) for error in errors)):
            raise errors[0] if errors else PeerFailed("another rank of this replica failed")
        untouched = group.everyone(versions == list(map(compat.version, bucket.keep_alive.tensors)))
    if bucket.stateful or not untouched:
        reason = errors[0] if errors else DIVERGED
        raise OrchestratorError(f"{reason}. The step may have changed its state by then, so it was not run again.")
    return None
