import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from encoders import bert_folder
from support import published

EXAMPLES = Path(__file__).parents[1] / "launch" / "examples"


def run(name, *arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"\| full .*\| +[1-9]\d*$", done.stdout, re.MULTILINE) and "eager" not in done.stdout, done.stdout
    return done.stdout


@pytest.mark.parametrize("name", ["plain_module.py", "decode_step.py"])
def test_module_examples_replay(name, device):
    run(name, device)


@pytest.mark.hub
def test_the_embedding_job_finds_the_passage():
    assert "Best passage: Sourdough" in run("embed.py", published("sentence-transformers/all-MiniLM-L6-v2"), "cpu")


@pytest.mark.gpu
def test_the_embedding_job_on_a_gpu(tmp_path):
    assert "Best passage: " in run("embed.py", bert_folder(tmp_path), "cuda")
