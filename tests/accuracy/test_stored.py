"""References and results. The files in stored/ are of format 1, and must open in every later release."""

import json
import shutil
from pathlib import Path

import pytest

from orchestrator import UsageError, evaluate
from orchestrator.accuracy.paths import RunPath
from orchestrator.accuracy.references import References
from orchestrator.accuracy.results import Results

STORED = Path(__file__).with_name("stored")
ENTRY = {"model": "org/model", "dtype": "bfloat16", "path": "tp=2", "accuracy": 90}


def path(text):
    return RunPath.parse(text, {"dtype": "bf16"})


def test_a_stored_score_is_for_one_model_dtype_path_and_task():
    references = References(STORED / "references.json", "org/model", "0123456789abcdef")
    assert references.score(path("tp=1")) == 93.75
    assert references.score(path("compile dp=2,tp=2")) == 92
    assert [references.score(path(text)) for text in ("tp=2,dp=2", "dtype=float32", "mode=eager")] == [None] * 3
    assert References(STORED / "references.json", "org/other", "0123456789abcdef").score(path("")) is None
    other_task = References(STORED / "references.json", "org/model", "another")
    assert other_task.score(path("")) is None and other_task.has_another_task(path(""))
    assert other_task.score(path("tp=2,dp=2,compile")) == 92


def test_recording_keeps_the_scores_of_other_runs_and_lowers_none(tmp_path):
    first, second = (References(tmp_path / "scores.json", "org/model", "task") for _ in range(2))
    first.record(path("tp=1"), 90, 10, "a.tsv")
    second.record(path("tp=2"), 80, 10, "a.tsv")
    second.record(path("tp=1"), 10, 10, "a.tsv")
    stored = json.loads((tmp_path / "scores.json").read_text())["scores"]
    assert [(entry["path"][:4], entry["accuracy"]) for entry in stored] == [("tp=1", 90), ("tp=2", 80)]


def test_a_folder_has_one_name_however_it_is_written(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    References(tmp_path / "scores.json", str(tmp_path / "model"), "task").record(path(""), 90, 10, "a.tsv")
    monkeypatch.chdir(tmp_path / "model")
    assert References(Path("../scores.json"), ".", "task").score(path("")) == 90


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"format": 2, "scores": []}, "this release reads"),
        ({"format": 1, "scores": [ENTRY | {"accuracy": 0.8}]}, "in points, such as 80"),
        ({"format": 1, "scores": [ENTRY | {"accuracy": "90"}]}, "from 0 to 100"),
        ({"format": 1, "scores": [ENTRY | {"path": "tp2"}]}, "KEY=VALUE"),
        ({"format": 1, "scores": [ENTRY, ENTRY | {"accuracy": 50}]}, "two scores"),
    ],
)
def test_a_doubtful_reference_is_refused(stored, message, tmp_path):
    (tmp_path / "scores.json").write_text(json.dumps(stored))
    with pytest.raises(UsageError, match=message):
        References(tmp_path / "scores.json", "org/model", "task").score(path("tp=2"))


def test_stored_results_open_but_only_for_their_own_run(tmp_path):
    file = Path(shutil.copy(STORED / "results.jsonl", tmp_path))
    results = Results(file, {"model": "org/model"})
    assert results.missing("tp=2,dp=1,mode=auto,dtype=bfloat16", 2) == [1]
    assert results.of("baseline,dtype=bfloat16", 1)[0].correct
    with pytest.raises(UsageError, match="its run differs in model"):
        Results(file, {"model": "org/other"})
    assert file.read_bytes() == (STORED / "results.jsonl").read_bytes()


def test_the_recipe_gates_qwen3_with_breakable_prefill_graphs():
    arguments = evaluate.parse(["--config", str(STORED.parents[2] / "launch/accuracy/qwen3-8b-mgsm.toml")])
    (gated,) = (RunPath.parse(text, vars(arguments)) for text in arguments.path)
    assert (arguments.model, arguments.data.name) == ("Qwen/Qwen3-8B", "mgsm_en.tsv")
    assert (arguments.limit, arguments.min_accuracy) == (200, 0.8) and gated.options()["split_at"]
