"""The driver of test_two_hosts.py. It runs in a network namespace of its own, and prints what it saw as JSON.

The second host is another namespace, behind a veth pair. It has its own process ids, and sees neither the driver's
folder nor the tests. Neither host has a route to anywhere else, and both namespaces end with their processes.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import ray

from clusters import ROOT, Cluster
from orchestrator import Generator, OrchestratorError

HERE, THERE = "10.77.0.1", "10.77.0.2"
OPTIONS = {"executor": "ray", "device": "cpu", "max_batch": 2, "max_prefill_tokens": 16, "timeout_s": 10}
SECOND_HOST = f"""
set -e
nsenter --target {os.getpid()} --net ip link set "$0" netns $$
ip link set lo up; ip address add {THERE}/24 dev "$0"; ip link set "$0" up
for hidden in "$1" "$2" "$3" /dev/shm; do mount -t tmpfs none "$hidden"; done
shift 3
exec unshare --pid --fork --mount-proc --kill-child "$@"
"""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def second_host(cluster, link):
    ip(f"link add {link} type veth peer name {link}-far")
    ip(f"link set {link} master cluster up")
    under = [
        "unshare",
        "--net",
        "--mount",
        "sh",
        "-c",
        SECOND_HOST,
        f"{link}-far",
        Path.cwd(),
        ROOT / "tests",
        cluster.folder,
    ]
    return cluster.add_node(1, host=THERE, under=under, environment={"TMPDIR": str(Path.cwd())})


def look(_):
    sockets = psutil.Process().net_connections()
    return {
        "listens": sorted({c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN}),
        "talks to": sorted({c.raddr.ip for c in sockets if c.raddr}),
        "sees the driver's files": os.path.exists(os.path.join(FOLDER, "model")),
    }


def run(cluster, link, model, prompts, count, **options):
    node = second_host(cluster, link)
    with Generator(model, **OPTIONS, **options, placement_timeout_s=8) as generator:

        def tokens(futures):
            return [future.result(120).token_ids for future in futures]

        seen = {"ranks": generator.ranks.apply(look), "tokens": tokens(generator.submit(prompts, max_new_tokens=count))}
        generator.ranks.update_weights("update")
        seen["updated"] = tokens(generator.submit(prompts, max_new_tokens=count))
        futures = generator.submit(prompts * 4, max_new_tokens=count)
        futures[0].result()
        ip(f"link set {link} down")
        start, seen["in flight"] = time.monotonic(), sum(not future.done() for future in futures)
        try:
            seen["after the cut"] = tokens(futures)
        except OrchestratorError as error:
            seen["error"] = type(error).__name__, error.rank, str(error)
        seen["failures"] = generator.ranks.report().failures
    print(f"{link}: done {time.monotonic() - start:.1f} s after the cut", file=sys.stderr)
    cluster.remove_node(node)
    return seen


if __name__ == "__main__":
    FOLDER = os.getcwd()
    sys.path.insert(0, FOLDER)
    import users_package

    work = json.loads(sys.argv[1])
    for words in (
        "link set lo up",
        "link add cluster type bridge",
        f"address add {HERE}/24 dev cluster",
        "link set cluster up",
    ):
        ip(words)
    with Cluster(HERE) as cluster:
        cluster.add_node(1, host=HERE)
        ray.init(cluster.address, _node_ip_address=HERE, logging_level="ERROR", log_to_driver=False)
        seen = {"dp": run(cluster, "first", users_package.build, **work, dp=2, debug_dump_path="dump")}
        ip("neighbour flush all")
        seen["tp"] = run(cluster, "second", "model", **work, tp=2)
        ray.shutdown()
    print(json.dumps(seen))
