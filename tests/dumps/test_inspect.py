"""The inspector on a stored dump. `format-1` must open in every later release, so it is never made anew."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from culprits import inspected, overview
from orchestrator import capture

STORED = Path(__file__).with_name("format-1")
KNOWN = [("divergence", "rank_1", "/project/model.py:26"), ("killed", "rank_0", "/project/model.py:29")]


@pytest.fixture
def dump(tmp_path):
    return shutil.copytree(STORED, tmp_path / "dump")


def found(*words):
    return [(f["kind"], f["rank"], f["where"]) for f in overview(*words)["findings"]]


def test_the_first_format_opens(tmp_path):
    assert found(STORED) == KNOWN
    code, text = inspected(STORED, "--rank", "rank_0", "--bucket", "4", "--html", tmp_path / "new" / "page.html")
    assert code == 1 and text.index("rank_1 | eager!") < text.index("Verdict: 2 problems")
    assert "up.weight" in text and "aten.addmm.default" in text and "Break 1: route" in text
    assert "break: route" in (tmp_path / "new" / "page.html").read_text()


def test_the_command_needs_no_torch():
    program = "import sys, orchestrator.doctor, orchestrator.inspect as i; i.main(sys.argv[1:]); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", program, STORED], text=True).split()
    assert "diverged:" in words and "torch" not in words


def test_a_missing_rank_is_reported(dump):
    shutil.rmtree(dump / "rank_1")
    assert found(dump) == [KNOWN[1], ("missing", "rank_1", "")]
    code, text = inspected(dump, "--html", dump / "page.html")
    assert code == 1 and "rank_1 is missing" in text


@pytest.mark.parametrize("tail", [b'{"time": 17, "ev', b"\0\0\xff\xfe", b"[1]"])
def test_a_torn_last_line_is_reported(dump, tail):
    (path,) = dump.glob("rank_0/*.jsonl")
    path.write_bytes(path.read_bytes() + tail)
    assert found(dump) == [*KNOWN, ("damaged", "rank_0", "")]
    assert f"the last line of {path.name} is torn" in inspected(dump)[1]


def test_an_empty_record_is_not_a_healthy_run(dump):
    for path in dump.glob("*/*.jsonl"):
        path.write_text("")
    assert found(dump) == [("damaged", "rank_0", ""), ("damaged", "rank_1", "")]


def test_a_folder_of_dumps_names_them(dump, capsys):
    assert inspected(dump.parent)[0] == 2 and str(dump) in capsys.readouterr().err.partition("Give one of: ")[2]


def test_any_file_may_be_cut_anywhere_or_lost(dump):
    words = ["--rank", "rank_0", "--compare", STORED, "--html", dump / "page", "--trace", dump / "trace"]
    for path in [path for path in dump.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        for length in range(0, len(whole), len(whole) // 7):
            path.write_bytes(whole[:length])
            assert inspected(dump, *words)[0] == 1, (path, length)
        path.unlink()
        assert inspected(dump, *words)[0] == 1, path
        path.write_bytes(whole)


def test_a_later_format_is_refused_by_number(dump, capsys):
    (path,) = dump.glob("rank_0/*.rank.json")
    path.write_text(json.dumps({"format": 99}))
    assert inspected(dump)[0] == 2 and "has format 99" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([STORED / "nowhere"], "No such file"),
        ([STORED.parent], "holds no debug dump"),
        ([STORED / "rank_0"], "Give its parent"),
        ([STORED, "--rank", "rank_7"], "Its ranks are rank_0, rank_1"),
        ([STORED, "--bucket", "batch=5"], "Its buckets are: batch=4"),
        ([STORED, "--run", "2"], "has no run '2'"),
        ([STORED, "--compare"], "has no run before"),
        ([STORED, "--html", STORED], "cannot be written"),
    ],
)
def test_bad_use_exits_with_two(words, said, capsys):
    assert inspected(*words) == (2, "") and said in capsys.readouterr().err


def test_the_trace_keeps_to_the_trace_event_format(tmp_path):
    """Perfetto drops slices of one track that overlap without nesting."""
    inspected(STORED, "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if (e["ph"], e["name"]) == ("M", "process_name")}
    assert list(names.values()) == ["rank_0", "rank_1"]
    assert [names[e["pid"]] for e in events if (e["ph"], e["name"]) == ("i", "died")] == ["rank_0"]
    for pid in names:
        slices, ends = [e for e in events if (e["ph"], e["pid"]) == ("X", pid)], []
        assert {"rehearse", "roll back", "commit", "batch=4"} <= {e["name"] for e in slices}
        for event in slices:
            start, end = event["ts"], event["ts"] + event["dur"]
            ends = [other for other in ends if other > start]
            assert 0 <= start <= end <= min(ends, default=end)
            ends.append(end)


def test_two_runs_differ_in_an_operator_but_not_in_its_line_number(tmp_path):
    def plain(x):
        return x.sin() + 1

    def moved(x):
        return x.sin() + 1

    def changed(x):
        return x.cos() + 1

    for function in (plain, moved, changed):
        capture(function, (torch.ones(2),), debug_dump_path=tmp_path / function.__name__)
    assert inspected(tmp_path / "moved", "--compare", tmp_path / "plain")[0] == 0
    code, text = inspected(tmp_path / "changed", "--compare", tmp_path / "plain")
    assert code == 1 and "second run: aten.cos.default" in text and "return x.sin() + 1" in text


def test_a_large_dump_is_judged_without_opening_its_buckets(tmp_path):
    """One real rank, copied. Every bucket's file is gone, so opening one would be reported."""
    capture(torch.relu, (torch.ones(2, 2),), batch=range(1, 51), mode="eager", debug_dump_path=tmp_path / "one")
    for name in (f"rank_{i}_dp_{j}" for i in range(8) for j in range(8)):
        shutil.copytree(tmp_path / "one/rank_0", tmp_path / "all" / name, ignore=shutil.ignore_patterns("*.buckets"))
    code, text = inspected(tmp_path / "all")
    assert code == 0 and sum(line.split()[1:] == ["e"] * 50 + ["ok"] for line in text.splitlines()) == 64
