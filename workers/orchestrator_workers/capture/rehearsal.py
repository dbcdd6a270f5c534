"""Runs one bucket under the recorder, to learn what it writes and what a graph of it could not repeat."""

import dis
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..protocol import tree
from .attributes import Attributes, Change
from .breaks import Interruption, handled_by
from .checkpoint import host_random_state
from .recorder import Hazard, Recorder
from .runner import Runner
from .tape import Site, Tape


@dataclass
class Recording:
    tape: Tape = field(default_factory=Tape)
    hazards: list[Hazard] = field(default_factory=list)
    breaks: list[str] = field(default_factory=list)
    written: set[UntypedStorage] = field(default_factory=set)
    changes: list[Change] = field(default_factory=list)
    """Made outside breaks."""
    volatile: set[str] = field(default_factory=set)
    """Attributes that may change without making a graph stale."""
    result: Any = None


def record(runner: Runner, inputs: Sequence[Tensor], listen: bool = True) -> Recording:
    """Run the step once, and leave its effects in place. Whatever it writes is saved to the checkpoint first."""
    program, checkpoint, seen = runner.program, runner.checkpoint, Recording()
    recorder = Recorder(runner.device, seen.hazards.append, program.modules)
    recorder.listening, seen.tape = listen, recorder.tape
    own = {tensor.untyped_storage() for tensor in (*inputs, *program.scratch)}
    attributes, chance = Attributes(program.root), host_random_state()

    def before_op(op: Any, arguments: list[Any], written: list[Tensor]) -> None:
        for generator in (argument for argument in arguments if isinstance(argument, torch.Generator)):
            checkpoint.keep_generator(generator)
        for tensor in written:
            if tensor.layout == torch.strided and not recorder.made(tensor):
                seen.written.add(storage := tensor.untyped_storage())
                if storage not in own:
                    checkpoint.keep(storage)
                    program.written.add(storage)

    def note_changes() -> None:
        seen.changes += attributes.changes()
        if host_random_state() != chance:
            seen.hazards.append(Hazard("it draws from Python's or NumPy's random generator", Site()))

    def interrupt(call: Interruption) -> Any:
        nonlocal attributes, chance
        seen.breaks.append(call.name)
        with recorder.deaf():
            note_changes()
            before = Attributes(program.root) if seen.changes else attributes
            result = call.run()
            if changes := before.changes():
                seen.volatile |= {change.path for change in changes}
            attributes = Attributes(program.root) if changes or seen.changes else attributes
            chance = host_random_state()
            for tensor in tree.flatten(result)[1]:
                if recorder.made(tensor):
                    recorder.tape.window(tensor, new=True)
        return result

    recorder.before_op = before_op
    with recorder.running(), handled_by(interrupt):
        seen.result = runner.call(inputs)
    note_changes()
    tallies = {change.path for change in seen.changes if _is_tally(change)}
    seen.volatile |= tallies
    seen.changes = [change for change in seen.changes if change.path not in tallies]
    if program.hazard:
        seen.hazards.append(Hazard(program.hazard, Site()))
    if kind := tree.opaque_type(tree.flatten(seen.result)[0]):
        seen.hazards.append(Hazard(f"it returns a {kind}, which cannot be rebuilt from a graph's outputs", Site()))
    return seen


def _is_tally(change: Change) -> bool:
    """Whether a function only ever adds to an outside variable, as a call counter does. No result depends on that."""
    if change.function is None or tree.flatten(change.value)[1]:
        return False
    lines = defaultdict(list)
    for instruction in dis.get_instructions(change.function):
        lines[instruction.positions and instruction.positions.lineno].append(instruction.argrepr.split(" + ")[-1])
    variable = change.path.partition(".")[0]
    return all(
        line.count(variable) <= 2 and {"+=", "append"} & set(line) for line in lines.values() if variable in line
    )


def ancestors(module: str) -> tuple[str, ...]:
    parts = module.split(".")
    return tuple(".".join(parts[:length]) for length in range(len(parts), 0, -1))


def attribute_hazards(changes: Iterable[Change]) -> list[Hazard]:
    return [Hazard(f"it changes the attribute {change.path}", Site("", ancestors(change.owner))) for change in changes]


def choose_breaks(runner: Runner, sites: Sequence[Site], variants: Iterable[Sequence[Tensor]]) -> frozenset[str]:
    """For each site, the smallest module around it whose results keep their form. Empty if one site has none.

    Every rank runs every variant, with sites or without, because the runs hold collectives.
    """
    forms: dict[str, list[list[Any]]] = {name: [] for site in sites for name in site.modules if name}

    def note(name: str, result: Any) -> None:
        spec, tensors = tree.flatten(result)
        forms[name][-1].append(_is_fixed(spec) and (spec, [tensor.shape for tensor in tensors]))

    with ExitStack() as hooks:
        for name in forms:
            hook = runner.program.modules[name].register_forward_hook(lambda _, __, out, name=name: note(name, out))  # type: ignore[misc]
            hooks.callback(hook.remove)
        for inputs in variants:
            for runs in forms.values():
                runs.append([])
            if runner.group.attempt(lambda inputs=inputs: [runner.call(inputs)]) is None:  # type: ignore[misc]
                for runs in forms.values():
                    runs.pop()
            runner.checkpoint.restore_tensors()

    def fits(name: str) -> bool:
        return (
            bool(name)
            and name not in runner.plan.breaks
            and all(all(run) and run == forms[name][0] for run in forms[name])
        )

    chosen = [next(filter(fits, site.modules), None) for site in sites]
    return frozenset() if None in chosen else frozenset(chosen)  # type: ignore[arg-type]


def _is_fixed(spec: tree.Spec) -> bool:
    """A number that comes out of a break may be one that it read from a tensor."""
    if spec[0] in ("plain", "opaque"):
        return spec[0] == "plain" and not isinstance(spec[1], (int, float, complex))
    return all(map(_is_fixed, spec[2:]))
