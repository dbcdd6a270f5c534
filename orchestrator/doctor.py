"""Check this machine, or a Ray cluster, before a launch, and say what to do about each problem.

Exits with 0 when nothing stands in the way, 1 for a problem, and 2 on bad use.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from .command import exit_code
from .config import Options
from .health import extensions, machine, trial_run
from .health.check import OK, PROBLEM, SKIPPED, WARNING, Check


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m orchestrator.doctor", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "extensions", nargs="*", metavar="PACKAGE", help="import names or paths to audit (default: all that need torch)"
    )
    add("-tp", "--tp", type=int, default=2, help="ranks for the tiny capture (default 2)")
    add("--device", default="auto", help="for the tiny capture: auto, cpu, cuda or cuda:N")
    add("--executor", choices=("spawn", "ray"), help="with ray, check every node of a cluster that is running")
    add("--ray-address", metavar="HOST:PORT", help="by default RAY_ADDRESS, or a cluster on this machine")
    add("--debug-dump-path", type=Path, metavar="DIR", help="keep a dump of the tiny capture")
    add("--json", action="store_true", help="print JSON in place of text")
    return parser


def _checks(given: argparse.Namespace) -> Iterator[Check]:
    options = {name: getattr(given, name) for name in ("tp", "device", "ray_address", "debug_dump_path")}
    options["executor"] = given.executor or ("ray" if given.ray_address else "spawn")
    Options(**options)  # Bad use is no problem of the machine's.
    has_torch = False
    for check in machine.checks():
        has_torch |= (check.name, check.state) == ("torch", OK)
        yield check
    yield from extensions.checks(given.extensions)
    if not has_torch:
        yield Check("capture", SKIPPED, "it needs a working torch")
    elif options["executor"] == "ray":
        from .health import cluster

        yield from cluster.checks(options, given.extensions)
    else:
        yield trial_run.check(options)


def _examine(given: argparse.Namespace) -> int:
    checks = []
    for check in _checks(given):
        checks.append(check)
        if not given.json:
            lines = "\n".join(filter(None, (check.found, check.advice))).replace("\n", "\n" + " " * 24)
            print(f"{check.state:<8} {check.name:<14} {lines}", flush=True)
    problems, warned = (sum(check.state == state for check in checks) for state in (PROBLEM, WARNING))
    report = {"ok": not problems, "checks": list(map(asdict, checks))}
    print(json.dumps(report, indent=1) if given.json else f"\n{problems} problem(s), {warned} warning(s).")
    return 1 if problems else 0


def main(words: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(words)
    return exit_code(lambda: _examine(given))


if __name__ == "__main__":
    sys.exit(main())
