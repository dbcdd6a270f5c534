"""Ranks that differ are refused before their first collective."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import orchestrator_workers
from culprits import overview
from orchestrator import Orchestrator, RankError, UsageError
from orchestrator.guard import mismatch
from orchestrator_workers import fingerprint, releases
from orchestrator_workers.protocol.messages import Pretrained

OWN = {"orchestrator": "0.1.0 (aaaa)", "torch": "2.13.0+cpu", "transformers": "5.27.1", "model revision": "abc"}
ON_GPU = OWN | {"torch": "2.13.0+cu130"}


@pytest.mark.parametrize("field", OWN)
def test_each_difference_is_refused_with_a_table(field):
    error = mismatch(OWN, {"rank_0": ON_GPU | {field: "other"}, "rank_1": ON_GPU})
    assert error.rank == "rank_0" and f"differs in {field}" in str(error)
    rows = [[cell.strip() for cell in line.split("|")] for line in str(error).splitlines()[3:]]
    assert [(row[0], row[1 + list(OWN).index(field)]) for row in rows] == [
        ("controller", OWN[field]),
        ("rank_0", "other"),
        ("rank_1", ON_GPU[field]),
    ]


def test_only_the_controller_may_have_another_build_of_torch():
    assert mismatch(OWN, {"rank_0": ON_GPU, "rank_1": ON_GPU}) is None
    assert mismatch(OWN, {"rank_0": OWN, "rank_1": ON_GPU, "rank_2": ON_GPU}).rank == "rank_0"


def test_a_rank_with_another_transformers_never_joins(tmp_path, monkeypatch):
    """The first rank to start finds another release installed."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if '--multiprocessing-fork' in sys.argv:\n"
        "    try:\n"
        f"        os.mkdir({str(tmp_path / 'taken')!r})\n"
        "        import transformers\n"
        "        transformers.__version__ = '5.999.0'\n"
        "    except FileExistsError:\n"
        "        pass\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    with pytest.raises(RankError, match="differs in transformers") as refusal:
        Orchestrator(nn.Sequential(nn.Linear(4, 4)), tp=2, tp_plan={"0": "rowwise"}, debug_dump_path=tmp_path / "d")
    rows = {line.split()[0]: line for line in str(refusal.value).splitlines()[3:]}
    assert "5.999.0" in rows.pop(refusal.value.rank)
    assert len(rows) == 2 and all(transformers.__version__ in row for row in rows.values())
    result = overview(tmp_path / "d", "--rank", "rank_0")
    assert [(f["kind"], f["rank"]) for f in result["findings"]] == [("refused", refusal.value.rank)]
    assert "join" not in result["rank"]["phases_s"]


def test_a_revision_follows_the_files_and_not_their_place(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "config.json").write_text("{}")
    (first / "model.safetensors").write_bytes(bytes(200_000))
    copy = shutil.copytree(first, tmp_path / "copy")

    def same():
        return fingerprint.revision(Pretrained(str(first))) == fingerprint.revision(Pretrained(str(copy)))

    assert same()
    (copy / "model.safetensors").write_bytes(bytes(100_000) + b"\1" * 100_000)
    assert not same()
    assert fingerprint.revision(Pretrained(str(tmp_path / ("0123456789" * 4)))) == "012345678901"


def test_other_code_under_the_same_version_number_is_another_product(tmp_path):
    copy = shutil.copytree(Path(orchestrator_workers.__file__).parent, tmp_path / "orchestrator_workers")

    def product():
        program = "from orchestrator_workers.releases import product; print(product())"
        return subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).strip()

    assert product() == releases.product()
    (copy / "patch.py").write_text("edited = True\n")
    assert product() != releases.product()


def test_an_old_torch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(UsageError, match=r"torch 2\.9\.1\+cu128 is too old: 2\.11 or later"):
        Orchestrator(nn.Linear(4, 4), device="cpu")
