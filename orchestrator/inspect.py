"""Read a debug dump, and say which rank differs or failed first, where and why.

Exits with 0 when all was well, 1 for any recorded divergence or failure, and 2 on bad use.
"""

import argparse
import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from orchestrator_workers.protocol.errors import UsageError

from .command import exit_code
from .dumps import reader, text
from .dumps.comparison import compare
from .dumps.overview import bucket_detail, overview, rank_detail
from .dumps.page import page
from .dumps.trace import trace


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m orchestrator.inspect", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("path", type=Path, metavar="DIR", help="the folder that was given as debug_dump_path")
    add("--run", help="a run's name or place: 1 is the first, and -1, the default, the latest")
    add("--rank", metavar="NAME", help="one rank in detail, such as rank_1_dp_0")
    add("--bucket", metavar="SHAPE", help="one bucket in detail, such as batch=8")
    add("--compare", nargs="?", const="", metavar="DIR_OR_RUN", help="with another run; by default, the one before")
    add("--json", action="store_true", help="print JSON in place of text")
    add("--html", type=Path, metavar="FILE", help="also write one self-contained page")
    add("--trace", type=Path, metavar="FILE", help="also write a trace that ui.perfetto.dev opens")
    return parser


def _other_run(run: reader.Run, given: str) -> reader.Run:
    if given and Path(given).is_dir() and not Path(given).samefile(run.root):
        return reader.read(Path(given))
    if given and not Path(given).is_dir():
        return reader.read(run.root, given)
    if not (earlier := [name for name in run.others if name < run.name]):
        raise UsageError(f"{run.root} has no run before {run.name}. Give --compare another dump's folder.")
    return reader.read(run.root, earlier[-1])


def _write(path: Path, content: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from error


def _inspect(given: argparse.Namespace) -> int:
    run = reader.read(given.path, given.run)
    rank = run.rank(given.rank) if given.rank else None
    details: reader.Json = {"rank": rank_detail(rank)} if rank else {}
    if given.bucket:
        details["bucket"] = bucket_detail(run, given.bucket, rank)
    result = overview(run) | details  # Last, because reading a bucket's file may find it damaged.
    ok = result["ok"]
    if given.compare is not None:
        other = _other_run(run, given.compare)
        comparison = result["comparison"] = compare(other, run) | {"first": overview(other)}
        ok = ok and comparison["first"]["ok"] and not comparison["graphs"]
    if given.html:
        _write(given.html, page(run, result))
    if given.trace:
        _write(given.trace, json.dumps(trace(run)))
    print(json.dumps(result, indent=1) if given.json else text.render(result))
    return 0 if ok else 1


def main(words: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(words)

    def run() -> int:
        try:
            return _inspect(given)
        except (LookupError, TypeError, AttributeError) as error:
            raise UsageError(f"{given.path} holds a record that is not in the dump format ({error!r}).") from error

    return exit_code(run)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # As other commands do, when `head` has read enough.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
