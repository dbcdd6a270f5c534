import json
import os
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from orchestrator.health import extensions, machine
from orchestrator_workers import releases

ROOT = Path(__file__).parents[1]


def doctor(*words, first_on_path=None, **variables):
    paths = os.pathsep.join(map(str, filter(None, [first_on_path, *sys.path])))
    command = [sys.executable, "-m", "orchestrator.doctor", *map(str, words)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": paths} | variables, capture_output=True, text=True)


def checks_of(done):
    return {check["name"]: check for check in json.loads(done.stdout)["checks"]}


def test_this_machine_is_healthy(device):
    done = doctor("--json", "--device", device)
    assert done.returncode == 0, done.stdout + done.stderr
    states = {name: check["state"] for name, check in checks_of(done).items()}
    assert [states[name] for name in ("torch", "transformers", "capture")] == ["ok"] * 3
    assert {states[name] for name in ("CUDA", "driver", "NCCL", "Triton")} <= {"ok", "skipped" * (device == "cpu")}
    assert states["shared memory"] in ("ok", "warning") and device in checks_of(done)["capture"]["found"]


@pytest.mark.parametrize(
    ("source", "said"),
    [("__version__ = '2.4.1'", "torch 2.4.1 is older than 2.11"), ("raise OSError('no libcudnn')", "no libcudnn")],
)
def test_an_old_or_broken_torch_gets_advice_and_no_traceback(tmp_path, source, said):
    (tmp_path / "torch.py").write_text(source)
    done = doctor(first_on_path=tmp_path)
    assert done.returncode == 1 and said in done.stdout and "pip install" in done.stdout
    assert "Traceback" not in done.stdout + done.stderr


def test_every_node_of_a_cluster_is_checked(cluster):
    done = doctor("--json", "--executor", "ray", "-tp", 1)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = checks_of(done)
    assert [check["state"] for name, check in checks.items() if name.startswith("node ")] == ["ok", "ok"]
    assert [checks[name]["state"] for name in ("Ray", "fingerprint", "capture")] == ["ok"] * 3


def test_no_cluster_is_a_problem_and_none_is_started():
    pytest.importorskip("ray")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        done = doctor("--json", "--ray-address", f"127.0.0.1:{unanswered.getsockname()[1]}")
    assert done.returncode == 1 and "ray start --head" in checks_of(done)["Ray"]["advice"]
    assert "capture" not in checks_of(done)


def test_bad_use_is_not_the_machines_fault():
    done = doctor("-tp", 0)
    assert (done.returncode, done.stdout) == (2, "") and "tp must be a whole number" in done.stderr


def test_the_driver_must_know_the_major_version_of_cuda():
    assert machine.judge_driver((12, 2), "12.8").state == "ok"
    assert "Update the NVIDIA driver" in machine.judge_driver((12, 8), "13.0").advice


def test_the_oldest_versions_are_those_that_the_package_asks_for():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {f"torch>={releases.OLDEST_TORCH}", f"transformers>={machine.OLDEST_TRANSFORMERS}"} <= set(listed)


@pytest.fixture
def extension(tmp_path, monkeypatch):
    """Installs a package whose binary calls one function of torch."""
    if not (shutil.which("gcc") and shutil.which("nm")):
        pytest.skip("needs gcc and nm")
    monkeypatch.syspath_prepend(tmp_path)

    def install(name, symbol):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the audit imported it')")
        source = f"void {symbol}(void); void run(void) {{ {symbol}(); }}"
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / name / "kernels.so"]
        subprocess.run(command, input=source, text=True, check=True)
        (record := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\nRequires-Dist: torch>=2\n")
        (record / "RECORD").write_text(f"{name}/kernels.so,,\n")

    return install


def test_installed_extensions_are_audited(extension, monkeypatch):
    pytest.importorskip("torch_abi_audit")
    extension("steady", "aoti_torch_zero_")
    extension("tied", "_ZN3c1010TensorImpl17release_resourcesEv")
    extension("recent", "torch_tensor_to_pyobject")
    monkeypatch.setattr("torch.__version__", "2.12.0")
    found = {check.name.removeprefix("extension "): check for check in extensions.checks([])}
    assert (found["steady"].state, found["steady"].found) == (
        "ok",
        "it keeps to the stable ABI; it needs torch 2.9.0 or later",
    )
    assert found["tied"].state == "warning" and "does not keep to the stable ABI" in found["tied"].found
    assert (found["recent"].state, found["recent"].found) == (
        "problem",
        "it needs torch 2.14.0 or later, and this is 2.12.0",
    )
    (absent,) = extensions.checks(["no_such_package"])
    assert absent.state == "problem" and "cannot find" in absent.found


def test_without_the_audit_the_doctor_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_abi_audit", None)
    (check,) = extensions.checks(["flash_attn"])
    assert "flash_attn" in check.found and check.advice == "Run: pip install torch-abi-audit"


def test_we_ship_no_binary():
    assert not [path for name in ("orchestrator", "workers") for path in (ROOT / name).rglob("*.so")]
