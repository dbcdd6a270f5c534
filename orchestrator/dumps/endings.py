"""Finds the model's line in what is left of a rank that died or got stuck."""

import re
from typing import Any

from orchestrator_workers.dumping import last_line
from orchestrator_workers.protocol.errors import Fault, is_model_file
from orchestrator_workers.protocol.records import Event
from orchestrator_workers.protocol.redaction import without_secrets, without_values

_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.MULTILINE)
_OUR_WORDS = ("Stacks of ", "Thread 0x", "Current thread 0x", "Fatal Python error", '  File "', "It was ")


def line_in_stacks(stacks: str) -> str:
    """`stacks` are as `faulthandler` writes them. They may come from a machine with other paths than this one's."""
    for thread in reversed(stacks.split("(most recent call first)")):
        frames = _FRAME.findall(thread)
        ours = [place for place, (file, _) in enumerate(frames) if file.endswith(last_line.WORKER_FILE)]
        for file, line in frames[: ours[0]] if ours else ():
            if is_model_file(file) and not re.search(
                r"/orchestrator_workers/|/lib/python3[.\d]*/(?!\w+-packages)", file
            ):
                return f"{file}:{line}"
    return ""


def _clean(words: str) -> str:
    lines = words.strip().splitlines()
    return "\n".join(
        without_secrets(line) if line.startswith(_OUR_WORDS) else without_values(line, serving=True) for line in lines
    )


def _last_moment(stacks: str, ending: str) -> dict[str, Any]:
    where, exact = (found, True) if (found := line_in_stacks(stacks)) else last_line.parse(ending)
    return {"where": where, "code": last_line.code_at(where), "exact": exact}


def event(ending: str, why: Fault | None, stuck: bool, expected: bool) -> Event:
    """`ending` is from `Process.end`, and `why` is the controller's reason, if it ended the rank."""
    if why and stuck:  # The detail holds the stacks of every rank.
        own = why.detail.partition(f"Stacks of {why.rank}:")[2].partition("Stacks of ")[0]
        stacks = _clean(f"{why.detail}\n{last_line.last_output(ending)}")
        fields = {"summary": why.summary.removeprefix("stuck: "), "stacks": stacks}
        return Event("stuck", fields | _last_moment(own, ending))
    if why and not why.detail:  # Without a traceback it is not a fault that the rank has told of itself.
        return Event("fault", {"summary": without_secrets(why.summary)})
    if why or expected:
        return Event("stopped", {"after_failure": bool(why)})
    summary, _, words = ending.partition("\n")
    return Event("died", {"summary": without_secrets(summary), "stacks": _clean(words)} | _last_moment(words, ending))
