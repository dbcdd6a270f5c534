"""Installed outside the checkout, the command runs beside a user's own workers.py."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# The build backend comes with the test extra, so no index is needed.
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def call(*command, **options):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    environment |= options.pop("env", {})
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree's sources, so that what is not yet committed counts too."""
    pytest.importorskip("hatchling")
    copy = tmp_path_factory.mktemp("source")
    for name in ("orchestrator", "workers"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [ROOT / "pyproject.toml", ROOT / ".gitignore", ROOT / "README.md", *ROOT.glob("LICEN*")]:
        shutil.copy(path, copy)
    return copy


def wheel(source, folder):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source)
    (built,) = folder.glob("graph_capture_orchestrator-*-py3-none-any.whl")
    packages = {name.split("/")[0] for name in zipfile.ZipFile(built).namelist() if "dist-info" not in name}
    assert packages == {"orchestrator", "orchestrator_workers"}
    return built


def git_url(source, folder):
    if not shutil.which("git"):
        pytest.skip("needs git")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        call("git", *author, *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_installed_command_runs_beside_a_users_workers_module(package, source, tmp_path):
    home, project = tmp_path / "venv", tmp_path / "project"
    venv.create(home, symlinks=True)
    python, installed = home / "bin/python", Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    call(*PIP, "install", *OFFLINE, "--target", installed, package(source, tmp_path))
    # This lends it torch and the rest, but not the .pth file of an editable install of the checkout.
    (installed / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    project.mkdir()
    (project / "workers.py").write_text("raise SystemExit('the workers.py of the user was imported')")

    where = call(
        python, "-c", "import orchestrator as a, orchestrator_workers as b; print(a.__file__, b.__file__)", cwd=project
    )
    assert [Path(path).parents[1] for path in where.split()] == [installed] * 2
    words = ["-tp", 2, "--device", "cpu", "--max-batch", 1, "--max-new-tokens", 3]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    out = call(python, "-m", "orchestrator.launch", *words, cwd=project, env=offline)
    assert "rank_1 | cpu" in out and "12 tokens in" in out and "100% of" in out
