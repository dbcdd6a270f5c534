"""Two hosts with their own addresses and files. One run of two_hosts.py serves all of these tests."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import Generator
from support import random_prompts, saved, tiny

pytest.importorskip("ray")
pytestmark = pytest.mark.timeout(600)
PROMPTS, COUNT = random_prompts(4, 12), 24
USERS_PACKAGE = {
    "__init__.py": "def build():\n    from .parts.net import load\n    return load()\n",
    "parts/__init__.py": "",
    "parts/net.py": (
        "import pathlib, transformers\n"
        "def load():\n"
        "    import users_helper\n"
        "    folder = pathlib.Path(__file__).parent / users_helper.NAME\n"
        "    return transformers.AutoModelForCausalLM.from_pretrained(folder)\n"
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    trial = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "ip", "link", "add", "type", "veth"]
    if (
        not all(map(shutil.which, ("unshare", "nsenter", "ip")))
        or subprocess.run(trial, capture_output=True).returncode
    ):
        pytest.skip("needs the right to make network namespaces (root), with unshare, nsenter and ip")
    folder = tmp_path_factory.mktemp("driver")
    for place in ("model", "users_package/parts/stored"):
        saved(tiny("llama"), folder / place, max_shard_size="300KB")
    saved(tiny("llama", seed=1), folder / "update")
    for name, text in USERS_PACKAGE.items():
        (folder / "users_package" / name).write_text(text)
    (folder / "users_helper.py").write_text("NAME = 'stored'")
    return folder


@pytest.fixture(scope="module")
def spawned(folder):
    with Generator(folder / "model", device="cpu", max_batch=2, max_prefill_tokens=16, spare=False) as generator:
        before = [done.token_ids for done in generator.generate(PROMPTS, max_new_tokens=COUNT)]
        generator.ranks.update_weights(folder / "update")
        return before, [done.token_ids for done in generator.generate(PROMPTS, max_new_tokens=COUNT)]


@pytest.fixture(scope="module")
def seen(folder):
    driver = ["unshare", "--net", sys.executable, Path(__file__).with_name("two_hosts.py")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RAY_ADDRESS": ""}
    work = json.dumps({"prompts": PROMPTS, "count": COUNT})
    done = subprocess.run([*driver, work], cwd=folder, env=environment, stdout=subprocess.PIPE, timeout=500, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("layout", ["tp", "dp"])
def test_the_tokens_are_those_of_spawn_though_the_second_host_has_no_model_and_no_code(seen, spawned, layout):
    assert [rank["sees the driver's files"] for rank in seen[layout]["ranks"].values()] == [True, False]
    assert spawned[0] != spawned[1]
    assert (seen[layout]["tokens"], seen[layout]["updated"]) == spawned


def test_ranks_listen_only_on_the_clusters_address_and_only_for_their_peers(seen):
    first, second = seen["tp"]["ranks"].values()
    assert (first["listens"], second["listens"]) == (["10.77.0.1"], ["10.77.0.2"])
    assert "10.77.0.2" in first["talks to"]
    assert not any(rank["listens"] or rank["talks to"] for rank in seen["dp"]["ranks"].values())


def test_a_cut_between_replicas_loses_no_request(seen, spawned):
    assert seen["dp"]["in flight"] and seen["dp"]["after the cut"] == spawned[1] * 4
    assert seen["dp"]["failures"] and all(failure.startswith("rank_0_dp_1") for failure in seen["dp"]["failures"])


def test_a_cut_inside_the_only_replica_is_a_named_error(seen):
    kind, rank, text = seen["tp"]["error"]
    assert (kind, rank) == ("RankError", "rank_1") and "No replica is left" in text
    assert seen["tp"]["failures"][0].startswith("rank_1")


def test_dumps_from_both_hosts_are_under_the_drivers_path(seen, folder):
    here, there = ranks = sorted((folder / "dump").iterdir())
    assert [rank.name for rank in ranks] == ["rank_0_dp_0", "rank_0_dp_1"]
    own, brought = ({path.relative_to(rank) for path in rank.rglob("*")} for rank in (here, there))
    assert own == brought and any(path.parent.suffix == ".buckets" for path in brought)
