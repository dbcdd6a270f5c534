"""Real ranks go wrong in each way, and the inspector must name the rank and the line from the dump alone."""

import html
import json
import os
import re
import shutil
import subprocess
import warnings
from html.parser import HTMLParser

import pytest
import torch

from culprits import MARKUP, PLAN, Culprit, events, inspected, line_of, overview
from orchestrator import CaptureError, CaptureWarning, Orchestrator, RankError, UsageError

VICTIM, PEER = "rank_0_dp_1", "rank_1_dp_1"
X = torch.randn(4, 8)
KINDS = {
    "raises": "exception",
    "extra_collective": "divergence",
    "twin_collective": "divergence",
    "extra_operator": "divergence",
    "host_read": "uncapturable",
    "killed": "killed",
    "crashes": "died",
    "stalls": "stalled",
}
SECRET, PROMPTS, VALUES = "s3cr3t-0f-the-service", ("zebra quartz waltz", "fjord nymph vexing"), (7771.25, 6661.5)


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    """One run in which each method is captured in turn."""
    path, model = tmp_path_factory.mktemp("dump"), Culprit(VICTIM, tmp_path_factory.mktemp("fired"))
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("SERVICE_API_TOKEN", SECRET)
        patch.setenv("TORCH_REGISTRY_PASSWORD", SECRET[::-1])
        with Orchestrator(model, tp=2, dp=2, tp_plan=PLAN, device="cpu", timeout_s=6, debug_dump_path=path) as ranks:
            assert ranks.debug_dump_folder(VICTIM) == path / VICTIM
            with pytest.raises(UsageError, match="no rank 'rank_9'"):
                ranks.debug_dump_folder("rank_9")
            for method in KINDS:
                ranks.capture((X,), method=method, batch=[4])
            step = ranks.capture((torch.full((4, 8), VALUES[0]), PROMPTS[0]), method="gossips", batch=[4])
            with pytest.raises(RankError, match=PROMPTS[1]):
                step.on(1)(torch.full((3, 9), VALUES[1]), PROMPTS[1])
    assert set(os.listdir(model.folder)) == {*KINDS, "gossips"} - {"extra_operator", "host_read"}
    return path


@pytest.mark.parametrize("method", KINDS)
def test_the_rank_and_the_line_are_named(dump, method):
    (finding,) = [f for f in overview(dump)["findings"] if any(b.startswith(f"{method}#") for b in f["buckets"])]
    assert (finding["kind"], finding["ranks"], finding["exact"]) == (KINDS[method], [VICTIM], True)
    assert finding["where"].endswith(line_of(method))
    assert finding["waited"] == ([] if method == "extra_operator" else [PEER])
    code, text = inspected(dump)
    assert code == 1 and line_of(method) in text and "\x1b" not in text


def test_a_divergence_shows_the_line_on_each_side(dump):
    finding = next(f for f in overview(dump)["findings"] if f["where"].endswith(line_of("extra_collective")))
    odd, usual = finding["sides"]
    assert (odd["ranks"], usual["ranks"]) == ([VICTIM], ["rank_0_dp_0", "rank_1_dp_0", PEER])
    assert "float32[3]" in odd["name"] and "torch.zeros(3)" in odd["code"]
    assert "float32[4, 8]" in usual["name"] and "self.down(" in usual["code"]


def test_failures_keep_their_tracebacks_and_stacks(dump):
    found = {f["kind"]: f["detail"] for f in reversed(overview(dump)["findings"])}
    assert "in raises" in found["exception"] and "ValueError: planted" in found["exception"]
    assert "Segmentation fault" in found["died"] and "native last words" in found["died"]
    assert f"Stacks of {PEER}" in found["stalled"] and "in stalls" in found["stalled"]


def test_a_replaced_rank_continues_its_folder(dump):
    assert sorted(path.name for path in dump.iterdir()) == ["rank_0_dp_0", VICTIM, "rank_1_dp_0", PEER]
    lives = [e["event"] for e in events(dump / VICTIM) if e["event"] in ("started", "died", "stuck", "stopped")]
    assert lives == ["started", "died", "started", "died", "started", "stuck", "started", "stopped"]


def test_it_is_plain_text_without_secrets_prompts_or_values(dump):
    files = {path: path.read_text() for path in dump.rglob("*") if path.is_file()}
    assert {path.suffix for path in files} == {".json", ".jsonl", ".log"}
    assert all(json.loads(text)["format"] == 1 for path, text in files.items() if path.suffix == ".json")
    private = [SECRET, SECRET[::-1], *" ".join(PROMPTS).split()]
    assert [(word, path.name) for word in private for path, text in files.items() if word in text] == []
    (log,) = (dump / VICTIM).glob("*.log")
    assert "native: <hidden>" in files[log]
    assert "seen: <hidden>" in files[log] and files[log].count("in gossips\n") >= 2
    assert not any(re.search(r"\b(7771\.2|6661\.5|7\.771\d*e)", text) for text in files.values())


def test_the_page_shows_it_all_in_a_browser_and_text_stays_text(dump, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    page, picture = tmp_path / "page.html", tmp_path / "page.png"
    assert inspected(dump, "--html", page)[0] == 1
    parser, used = HTMLParser(), set()
    parser.handle_starttag = lambda tag, attributes: used.update([tag], dict(attributes))
    parser.feed(page.read_text())
    assert "title" in used and not used & {"src", "href", "script", "link"} and "url(" not in page.read_text()
    # Without its policy, a script that got through the escaping would run.
    page.write_text(page.read_text().replace("Content-Security-Policy", "none"))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    command = [browser, *(f"--{flag}" for flag in flags.split()), *["--no-sandbox"] * (os.geteuid() == 0)]
    command += ["--disable-sync", f"--user-data-dir={tmp_path}/profile", f"--screenshot={picture}", "--dump-dom"]
    shown = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, check=True).stdout
    assert "<title>owned" not in shown and "<script" not in shown and "<img" not in shown
    assert MARKUP.partition("\x1b")[0] in html.unescape(shown)
    assert shown.count('class="lane"') == 4 and shown.count('class="segments"') >= len(KINDS)
    assert 'class="odd"' in shown and all(line_of(method) in shown for method in KINDS)
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    """A run that fails and then one that does not, into one path. Two ranks have no majority."""
    path, model = tmp_path_factory.mktemp("runs"), Culprit("rank_0", tmp_path_factory.mktemp("fired"))
    with Orchestrator(model, tp=2, tp_plan=PLAN, device="cpu", debug_dump_path=path) as ranks:
        for method in ("extra_collective", "twin_collective", "early_collective"):
            ranks.capture((X,), method=method)
        with pytest.raises(CaptureError, match=r"rank_0: a break differs between ranks: the break .*clone"):
            ranks.capture((X,), method="lone_break", strict=True)
        os.rmdir(f"{model.folder}/extra_collective")
        with pytest.raises(CaptureError, match=rf"rank_0: collective 2 differs.*{line_of('extra_collective')}"):
            ranks.capture((X,), method="extra_collective", strict=True)
        assert ranks.capture((X,), method="lone_break", mode="eager")(X).shape == X.shape
    first = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    with Orchestrator(model, tp=2, tp_plan=PLAN, device="cpu", debug_dump_path=str(path)) as ranks:
        step, _ = ranks.capture((X,), batch=[1, 4]), ranks.capture((X,), method="marked", batch=[4])
        ranks.reset()
        for _ in range(50):
            step(X)
    assert all(file.read_bytes() == data for file, data in first.items())
    return path


def test_an_extra_collective_is_found_without_a_majority(two_runs):
    found = overview(two_runs, "--run", "1")["findings"][:3]
    lines = [line_of(f"{kind}_collective") for kind in ("extra", "twin", "early")]
    assert [(f["ranks"], f["where"].rpartition("/")[2]) for f in found] == [(["rank_0"], line) for line in lines]


def test_uneven_shards_marked_breaks_and_an_earlier_run_are_no_problem(two_runs):
    result = overview(two_runs, "--rank", "rank_0")
    assert (result["findings"], len(result["other_runs"])) == ([], 1)
    assert sorted(path.name for path in two_runs.iterdir()) == ["rank_0", "rank_1"]
    assert [cell["mode"] for cell in result["grid"]["rank_1"].values()] == ["full", "full", "breakable"]
    about, other = result["rank"]["about"], overview(two_runs, "--rank", "rank_1")["rank"]["about"]
    assert (about["shards"]["up.weight"], other["shards"]["up.weight"]) == ("float32[11, 8]", "float32[10, 8]")
    assert (about["versions"]["torch"], about["device"]["name"]) == (torch.__version__, "cpu")
    assert about["settings"]["tp_plan"] == PLAN


def test_each_phase_is_timed_and_a_replay_leaves_no_record(two_runs):
    rank = overview(two_runs, "--rank", "rank_1")["rank"]
    phases = ("load", "rehearse", "warm up", "capture", "verify", "roll back", "commit", "reset")
    assert all(rank["phases_s"][phase] > 0 for phase in phases)
    names = [event.get("name", event["event"]) for event in events(two_runs / "rank_1")]
    assert set(names[len(names) - names[::-1].index("commit") :]) == {"release", "stopped"}


def test_one_bucket_in_detail(two_runs):
    plain, marked = overview(two_runs, "--bucket", "batch=4", "--rank", "rank_1")["bucket"]
    assert [call["name"] for call in plain["collectives"]] == [
        "all_reduce(sum) of float32[4, 8] on cpu",
        "all_gather of float32[4, 2] on cpu",
    ]
    first = plain["operators"][0]
    assert (first["name"], plain["sites"][first["site"]]["module"]) == ("aten.addmm.default", "up")
    assert 0 <= plain["error"] < 1e-5 and plain["memory_bytes"] > 0
    assert (len(marked["breaks"]), marked["segments"]) == (1, 2)
    assert [op["name"] for op in marked["operators"] if "in_break" in op] == ["aten.relu.default"]


def test_two_runs_are_compared(two_runs):
    code, text = inspected(two_runs, "--compare")
    assert code == 1 and "The first run: 4 problems" in text and "settings.seed" in text


def test_a_rank_that_only_waited_is_not_blamed_in_a_later_attempt(tmp_path, capfd):
    model = Culprit("rank_0", tmp_path)
    with Orchestrator(model, tp=2, tp_plan=PLAN, device="cpu", debug_dump_path=tmp_path / "dump") as ranks:
        with pytest.warns(CaptureWarning):
            ranks.capture((X,), method="host_read", batch=[2, 4])
        ranks.capture((X,), method="exits")
        ranks.apply(lambda module: os.write(1, b"still shown\n"))
    assert capfd.readouterr().out.count("still shown") == 2
    found = [(f["kind"], f["ranks"], f["phase"]) for f in overview(tmp_path / "dump")["findings"]]
    assert found == [("uncapturable", ["rank_0"], "rehearse"), ("died", ["rank_0"], "rehearse")]
