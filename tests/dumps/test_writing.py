"""Where a dump goes, what happens when it cannot be written, and what is kept out of it."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from culprits import events, inspected, overview
from faults import wait_for
from orchestrator import CaptureWarning, DumpWarning, Orchestrator, UsageError, capture
from orchestrator.dumps.writer import VARIABLE, Dump
from orchestrator_workers.dumping.last_line import LastLine, Tracer, parse
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.records import Event
from orchestrator_workers.protocol.redaction import plain_settings, without_secrets, without_values

X = torch.randn(4, 8)


class Reader(nn.Module):
    def forward(self, x):
        return x * x.max().item()


def model():
    return nn.Sequential(nn.Linear(8, 8), Reader(), nn.Linear(8, 8))


def test_nothing_is_written_unless_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(VARIABLE, "")
    with Orchestrator(nn.Linear(8, 8), device="cpu") as ranks:
        assert ranks.debug_dump_folder("rank_0") is None
        assert ranks.apply(lambda module: sys.gettrace()) == {"rank_0": None}
    assert not os.listdir()


def test_the_variable_overrides_the_option_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "variable"))
    with warnings.catch_warnings(action="error"):
        capture(nn.Linear(8, 8), (X,))
    with pytest.warns(DumpWarning, match=f"{VARIABLE}=.* overrides debug_dump_path"):
        capture(nn.Linear(8, 8), (X,), debug_dump_path=tmp_path / "option")
    assert os.listdir(tmp_path) == ["variable"]
    result = overview(tmp_path / "variable")
    assert result["ok"] and list(result["ranks"]) == ["rank_0"] and len(result["other_runs"]) == 1


@pytest.mark.parametrize("path", [True, 3, "", b"bytes"])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(UsageError, match="debug_dump_path must be the path of a folder"):
        capture(nn.Linear(8, 8), (X,), debug_dump_path=path)


def test_a_host_read_is_a_failure_unless_breaks_were_asked_for(tmp_path):
    line = f"test_writing.py:{Reader.forward.__code__.co_firstlineno + 1}"
    with pytest.warns(CaptureWarning):
        capture(model(), (X,), debug_dump_path=tmp_path)
    capture(model(), (X,), mode="breakable", debug_dump_path=tmp_path)
    for run, code in (("1", 1), ("2", 0)):
        outcome, text = inspected(tmp_path, "--run", run)
        assert outcome == code and line in text and "read on the host" in text


def test_a_capture_that_is_repeated_keeps_the_files_of_the_first(tmp_path):
    module = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU())
    step = capture(module, (X,), debug_dump_path=tmp_path)
    module[1].negative_slope = 0.5
    step(X)
    assert len(list(tmp_path.glob("rank_0/*.buckets/*.json"))) == 2


def test_a_replay_runs_none_of_the_dumps_code(tmp_path):
    step, files = capture(model(), (X,), mode="breakable", debug_dump_path=tmp_path), set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        step(X)
    finally:
        sys.setprofile(None)
    assert __file__ in files and not [
        file for file in files - {__file__} if "/dump" in file.rpartition("orchestrator")[2]
    ]


def test_a_dataclass_is_not_taken_for_the_models_last_line(monkeypatch):
    owner = LastLine()
    for name, value in owner.environment.items():
        monkeypatch.setenv(name, value)
    with Tracer().following():
        Reader.forward(None, X)
        Rank()
    assert parse(owner.take())[0] == f"{__file__}:{Reader.forward.__code__.co_firstlineno + 1}"


def test_compiled_pieces_and_cuda_graphs_are_kept(tmp_path, device):
    class Block(nn.Module):
        def forward(self, x):
            return (x + 1).tanh()

    with Orchestrator(Block(), device=device, debug_dump_path=tmp_path) as ranks:
        ranks.capture((X,), compile=True, strict=True)
    (bucket,) = overview(tmp_path, "--bucket", "#1")["bucket"]
    texts = {file.name.split(".", 2)[-1]: file.read_text() for file in map(Path, bucket["files"])}
    assert "tanh" in texts["traced.txt"] and "def call(" in texts["generated.txt"]
    assert texts["dot"].startswith("digraph") if device == "cuda" else "dot" not in texts


def test_an_unwritable_folder_is_one_warning_and_the_ranks_serve(tmp_path):
    (blocked := tmp_path / "file").write_text("")
    module = nn.Linear(8, 8)
    with (
        pytest.warns(DumpWarning) as warned,
        Orchestrator(module, device="cpu", debug_dump_path=blocked / "x") as ranks,
    ):
        torch.testing.assert_close(ranks.capture((X,))(X), module(X))
    assert [str(one.message) for one in warned if one.category is DumpWarning] == [
        f"The debug dump in {blocked}/x cannot be written: Not a directory. The ranks carry on, and the dump has gaps."
    ]


def test_a_full_disk_is_reported_and_writing_goes_on_once_there_is_room(tmp_path):
    dump = Dump.open(tmp_path, {}, background=False)
    dump.started(Rank(), 1)
    (path,) = tmp_path.glob("rank_0/*.jsonl")
    kept = path.rename(tmp_path / "kept")
    path.symlink_to("/dev/full")
    with pytest.warns(DumpWarning, match="No space left on device"):
        dump.write("rank_0", Event("vote", {}))
    kept.replace(path)
    dump.write("rank_0", Event("stopped", {}))
    assert [f["summary"] for f in overview(tmp_path)["findings"]] == ["1 records could not be written"]
    assert overview(tmp_path, "--rank", "rank_0")["rank"]["events"][-1]["event"] == "stopped"


def test_a_disk_that_hangs_does_not_hold_up_the_caller(tmp_path):
    dump = Dump.open(tmp_path, {})
    (folder := dump.folder("rank_0")).mkdir()
    os.mkfifo(log := folder / f"{dump.run}.log")  # Opening it blocks until somebody reads.
    dump.write("rank_0", Event("vote", {}))
    dump.write("rank_0", Event("stopped", {}))
    wait_for(lambda: list(folder.glob("*.jsonl")) and events(folder))
    assert len(events(folder)) == 1
    reader = os.open(log, os.O_RDONLY | os.O_NONBLOCK)
    dump.close()
    os.close(reader)
    assert len(events(folder)) == 2


def test_a_process_that_is_killed_leaves_a_dump_that_can_be_read(tmp_path):
    program = (
        "import os, torch, orchestrator; orchestrator.capture(lambda x: os.kill(os.getpid(), 9), (torch.ones(1),))"
    )
    environment = os.environ | {VARIABLE: str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == -9
    (finding,) = overview(tmp_path)["findings"]
    assert (finding["kind"], finding["phase"]) == ("unfinished", "rehearse")


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ("bad tensor([[1., 2.],\n [3., 4.]], grad_fn=<Add>) here", "bad tensor(<hidden>) here"),
        ("ids [5, 9, 101, 7, 8, 2] and [5 9]", "ids <hidden> and <hidden>"),
        ("it is [0.25, -1e-07] or 3.", "it is [<hidden>] or <hidden>"),
        ("shape [8, 21] needs 1.50 GiB in torch 2.13.0", "shape [8, 21] needs 1.50 GiB in torch 2.13.0"),
        ("hf_" + "a" * 30 + " with Bearer abc.def", "<hidden> with Bearer <hidden>"),
        ("https://me:pw@host/x?sig=abc failed", "https://<hidden>@host/x?<hidden> failed"),
    ],
)
def test_messages_lose_values_and_keep_shapes(said, kept):
    assert without_values(said) == kept


def test_a_request_may_be_in_any_number_or_quotation():
    assert without_values("id 31337 of 'my text' in layer_2", serving=True) == "id <hidden> of <hidden> in layer_2"


def test_settings_and_code_lose_their_secrets():
    settings = {"token": "abc", "max_new_tokens": 5, "env": {"API_KEY": "x"}, "group": object()}
    expected = {"token": "<hidden>", "max_new_tokens": 5, "env": {"API_KEY": "<hidden>"}, "group": "<object>"}
    assert plain_settings(settings) == expected
    assert without_secrets('connect(password="hunter22") * 2.5') == "connect(password=<hidden>) * 2.5"


@pytest.mark.timeout(60)
@pytest.mark.parametrize("unit", ["tensor((", "[1, ", "1", "'", " '", "://", "?a", "token='", " "])
def test_a_huge_message_is_cut_short(unit):
    assert len(without_values(unit * 1_000_000, serving=True)) < 1_000_000
    assert len(without_values(unit * 1_000_000)) < 1_000_000
