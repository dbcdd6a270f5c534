"""Run the tests with the oldest and the newest torch and transformers that can be installed.

Each pair gets a virtual environment of several GB, which later runs reuse. Other arguments go to pytest.
"""

import argparse
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VARIED = ("torch", "transformers")
ENDS = ("oldest", "newest")


def requirements(end):
    """The project's own, with the varied ones held at their lower bounds for "oldest"."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = project["dependencies"] + project["optional-dependencies"]["test"]
    return [r.replace(">=", "==") if end == "oldest" and r.partition(">=")[0] in VARIED else r for r in listed]


def build(end, folder):
    """pip runs every time, so that "newest" follows new releases."""
    python = folder / "bin" / "python"
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--upgrade"]
    return subprocess.run([*install, *requirements(end)]).returncode == 0


def installed(python):
    program = f"from importlib.metadata import version; print(*(n + ' ' + version(n) for n in {VARIED}), sep=', ')"
    return subprocess.run([python, "-c", program], capture_output=True, text=True, check=True).stdout.strip()


def main():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "orchestrator", "versions")
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=ENDS, help="one end of the range")
    parser.add_argument("--environments", type=Path, default=cache, metavar="DIR", help=f"default {cache}")
    parser.add_argument("--no-install", action="store_true", help="use the environments as they are")
    parser.add_argument("--no-tests", action="store_true", help="only build the environments")
    given, for_pytest = parser.parse_known_args()
    outcomes, failed = [], False
    for end in [given.only] if given.only else ENDS:
        folder = given.environments.resolve() / end
        python = folder / "bin" / "python"
        if not (python.exists() if given.no_install else build(end, folder)):
            outcomes.append(f"{end}: FAILED, not installed in {folder}")
            failed = True
            continue
        outcome = "built"
        if not given.no_tests:
            # The checkout is not installed, so that one environment serves any checkout.
            environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'workers'}"}
            code = subprocess.run([python, "-m", "pytest", *for_pytest], cwd=ROOT, env=environment).returncode
            outcome, failed = "FAILED" if code else "passed", failed or code != 0
        outcomes.append(f"{end}: {installed(python)}: {outcome}")
    print(*outcomes, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
