"""Real Ray clusters that make no request to the outside, and leave nothing behind."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
ISOLATION = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://none",  # A head would still report that statistics are off.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback, and no look for a route to the outside.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
}
_QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "enable_worker_prestart": False}
_QUICK |= {"prestart_worker_first_driver": False, "health_check_timeout_ms": 3000}
# This is what `ray.cluster_utils` does for a node. In a process of its own, it can have its own home and namespaces.
_NODE = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

settings = json.loads(sys.argv[1])
node = Node(RayParams(**settings), head="gcs_address" not in settings)
print("The node is up")
sys.stdin.read()
"""


def isolate():
    """Call it before Ray is imported. It also keeps this process away from the user's own cluster."""
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(ISOLATION, RAY_AUTH_TOKEN=secrets.token_hex(32))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Cluster:
    def __init__(self, host="127.0.0.1", port=None):
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # Socket paths must be short.
        # A head asks cloud metadata servers where it runs, unless its home has this file.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._port, self._nodes = port or free_port(), []
        self.address = f"{host}:{self._port}"

    def add_node(self, cpus, gpus=0, environment=None, host="127.0.0.1", under=(), **more):
        """The first is the head. Nodes have the package, but not the tests' own modules."""
        settings = {"num_cpus": cpus, "num_gpus": gpus, "resources": {"TPU": 0}, "node_ip_address": host}
        settings |= {"object_store_memory": 150 << 20, "temp_dir": str(self.folder), "min_worker_port": 0}
        settings |= {"max_worker_port": 0, "node_manager_port": 0, "dashboard_agent_listen_port": 0}
        head = {"gcs_server_port": self._port, "include_dashboard": False, "_system_config": _QUICK}
        settings |= ({"gcs_address": self.address} if self._nodes else head) | more
        own = {
            "HOME": str(self.folder),
            "HF_HUB_OFFLINE": "1",
            "RES_OPTIONS": "attempts:0",  # torch's store would ask a name server what its peers are called.
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "workers"])),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        }
        log = self.folder / f"node-{len(self._nodes)}.log"
        with log.open("w") as output:
            node = subprocess.Popen(
                [*under, sys.executable, "-c", _NODE, json.dumps(settings)],
                env=os.environ | own | ISOLATION | (environment or {}),
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        self._nodes.append(node)
        deadline = time.monotonic() + 120
        while "The node is up" not in log.read_text():
            assert node.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        return node

    def remove_node(self, node):
        """As a power cut would."""
        if node.poll() is None:
            root = psutil.Process(node.pid)
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            node.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for node in reversed(self._nodes):
            self.remove_node(node)
        shutil.rmtree(self.folder, ignore_errors=True)
