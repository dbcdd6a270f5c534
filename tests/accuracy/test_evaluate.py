"""The evaluate command on real ranks."""

import json
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from orchestrator import evaluate
from orchestrator.accuracy.questions import final_number
from support import byte_tokenizer, greedy, saved, tiny

QUESTIONS = [f"A crate holds {count} pears. How many do {count + 3} crates hold?" for count in range(12)]
SMALL = ["--max-batch", 2, "--max-new-tokens", 24, "--template", "{question}", "--data", "questions.tsv"]


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """The exit code, the verdicts and the notes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    Path("questions.tsv").write_text("".join(f"{question}\t7\n" for question in QUESTIONS))

    def run(*words, device="cpu", as_json=True):
        code = evaluate.main([*map(str, [*SMALL, "--device", device, *words]), *["--json"] * as_json])
        out, err = capfd.readouterr()
        return code, json.loads(out) if as_json and out else out, err

    return run


def failures(verdict):
    return [name for name, check in verdict.items() if isinstance(check, dict) and check["failed"]]


def test_from_no_reference_to_a_regression_with_a_resume_between(run):
    model, tokenizer = tiny("llama", vocab_size=257), byte_tokenizer()
    tokenizer.save_pretrained(saved(model, "model"))
    numbers = [final_number(tokenizer.decode(greedy(model, tokenizer.encode(text), 24))) for text in QUESTIONS]
    score = 100 * sum(number is not None for number in numbers) / 12
    assert 0 < score < 100
    Path("questions.tsv").write_text("".join(f"{q}\t{n or 0}\n" for q, n in zip(QUESTIONS, numbers, strict=True)))
    words = ["--model", "model", "--raw", "--output", "out.jsonl", "--path", "dp=2"]

    code, (first,), notes = run(*words)
    assert (code, first["status"], failures(first), first["dtype"]) == (3, "no reference", [], "float32")
    assert first["accuracy"]["score"] == first["accuracy"]["baseline"] == score
    assert first["top_token"]["tokens"] == 12 * 24 and 0 < first["divergence"]["limit"] < 1e-8
    assert "dtype=float32 8/12" in notes

    rows = Path("out.jsonl").read_text().splitlines(keepends=True)
    Path("out.jsonl").write_text("".join(rows[:-4]) + rows[-4][:30])  # As a kill would leave it.
    code, (resumed,), notes = run(*words, "--references", "scores.json", "--record")
    assert (code, resumed["status"], resumed["accuracy"]) == (0, "recorded as the reference", first["accuracy"])
    assert "8 of 12 results come from out.jsonl" in notes
    after = Path("out.jsonl").read_text().splitlines(keepends=True)
    assert after[:-4] == rows[:-4] and [json.loads(row)["item"] for row in after[-4:]] == [8, 9, 10, 11]

    words += ["--references", "scores.json"]
    code, text, notes = run(*words, as_json=False)
    assert code == 0 and ": passed" in text and "is 50.75 points" in text and "Capturing" not in notes
    assert run(*words, "--limit", 6)[0] == 3
    assert failures(run(*words, "--min-accuracy", 1)[1][0]) == ["minimum"]
    stored = json.loads(Path("scores.json").read_text())
    stored["scores"][0]["accuracy"] = 100
    Path("scores.json").write_text(json.dumps(stored))
    code, (regressed,), _ = run(*words, "--sigma", 5, "--record")
    assert (code, regressed["status"], failures(regressed)) == (1, "failed", ["reference"])
    assert json.loads(Path("scores.json").read_text()) == stored

    Path("model/chat_template.jinja").write_text("{{ messages[0].content }}")
    assert run(*words)[0] == 2
    Path("model/chat_template.jinja").unlink()
    saved(tiny("llama", seed=1, vocab_size=257), "model")
    code, _, notes = run(*words)
    assert code == 2 and "its run differs in weights" in notes


def test_a_wrong_shard_fails_its_own_path_alone_even_in_bfloat16(run, device):
    words = ["--model", "planted:wrong_shard", "--dtype", "bfloat16", "--references", "scores.json", "--record"]
    code, (split, whole), _ = run(*words, "--path", "tp=2", "--path", "tp=1,mode=breakable", device=device)
    assert (code, failures(split), failures(whole)) == (1, ["top_token", "divergence"], [])
    assert [entry["path"] for entry in json.loads(Path("scores.json").read_text())["scores"]] == [whole["path"]]
    assert whole["buckets"].endswith("breakable")


def test_a_stale_position_fails_a_model_that_solves_nothing(run, device):
    code, (verdict,), _ = run("--model", "planted:stale_position", "--min-accuracy", 0, device=device)
    assert (code, failures(verdict), verdict["accuracy"]["baseline"]) == (1, ["top_token", "divergence"], 0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_healthy_paths_pass_on_a_gpu(run, dtype):
    paths = ["--path", "tp=1", "--path", "tp=2", "--path", "mode=eager"]
    code, verdicts, _ = run("--model", "planted:healthy", "--dtype", dtype, "--min-accuracy", 0, *paths, device="cuda")
    assert code == 0, verdicts


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--path tp=0", "tp must be a whole number"),
        ("--path tp=1,tp=2", "at most one each"),
        ("--path mode=fast", "mode must be one of"),
        ("--path dtype=int8", "dtype must be one of"),
        ("--path compile=maybe", "true or false"),
        ("--path tp=7", "only 6 attention heads"),
        ("--template Solve", "must hold {question}"),
        ("--limit 0", "limit must be"),
        ("--record", "needs --references"),
        ("--references typo.json", "There is no file typo.json"),
        ("--output questions.tsv", "line 1 is not JSON"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(run, words, message):
    before = Path("questions.tsv").read_bytes()
    code, _, notes = run("--model", "planted:healthy", *words.split())
    assert code == 2 and message in notes and notes.count("\n") == 1
    assert Path("questions.tsv").read_bytes() == before


def test_help_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from orchestrator.evaluate import main; main(['--help'])"
    assert "--references" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
