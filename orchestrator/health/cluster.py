"""Checks every node of a Ray cluster that is running already."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator_workers import fingerprint
from orchestrator_workers.protocol.errors import UsageError

from ..executors.ray.session import Session
from ..guard import mismatch
from . import extensions, machine, trial_run
from .check import OK, PROBLEM, SKIPPED, Check

_ANSWER_S = 180
_SLIVER_OF_A_GPU = 0.001
"""Ray may hide the GPUs from a task that asks for none."""


def _examine(packages: Sequence[str]) -> tuple[fingerprint.Fingerprint, list[Check]]:
    checks = [*machine.checks(), *extensions.checks(packages)]
    return fingerprint.take(), checks


def checks(options: dict[str, Any], packages: Sequence[str]) -> Iterator[Check]:
    try:
        session = Session(options["ray_address"])
    except UsageError as error:
        what, _, advice = str(error).partition(". ")
        yield Check("Ray", PROBLEM, what, advice)
        return
    try:
        found = list(_nodes(session, packages))
        yield from found
        if any(check.state == PROBLEM for check in found):
            yield Check("capture", SKIPPED, "the cluster has problems")
        else:
            yield trial_run.check(options)
    finally:
        session.close()


def _nodes(session: Session, packages: Sequence[str]) -> Iterator[Check]:
    totals, free = session.totals(), session.free()

    def amount(nodes: dict[str, dict[str, float]], kind: str) -> str:
        return f"{sum(resources.get(kind, 0) for resources in nodes.values()):g}"

    sizes = (f"{amount(free, kind)} of {amount(totals, kind)} {kind}s" for kind in ("CPU", "GPU"))
    yield Check("Ray", OK, f"{ray.__version__}; {len(totals)} node(s); free: {', '.join(sizes)}")
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    examine: Any = ray.remote(max_calls=1, max_retries=0)(_examine)  # The process ends, and gives its GPU back.
    answers = {
        f"node {addresses[node]} ({node[:6]})": examine.options(
            num_cpus=0,
            num_gpus=_SLIVER_OF_A_GPU * (free.get(node, {}).get("GPU", 0) >= _SLIVER_OF_A_GPU),
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote(packages)
        for node, resources in totals.items()
        if resources.get("CPU")  # No rank is placed on a head without CPUs.
    }
    prints, deadline = {}, time.monotonic() + _ANSWER_S
    for name, answer in answers.items():
        try:
            prints[name], found = ray.get(answer, timeout=max(1, deadline - time.monotonic()))
        except ray.exceptions.RayError as error:
            ray.cancel(answer, force=True)
            advice = "See that the node is up, and has the same release of graph-capture-orchestrator installed."
            yield Check(name, PROBLEM, str(error).strip().rpartition("\n")[2], advice)
            continue
        yield Check(name, OK, "; ".join(f"{c.name} {c.found}" for c in found if c.name in ("torch", "CUDA")))
        yield from (replace(c, name=f"{name}: {c.name}") for c in found if c.advice)
    if refusal := mismatch(fingerprint.take(), prints):
        yield Check("fingerprint", PROBLEM, str(refusal), "Install the same versions everywhere.")
    elif prints:
        yield Check("fingerprint", OK, f"the same here and on {len(prints)} node(s)")
