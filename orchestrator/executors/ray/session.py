"""Joins a running cluster, and never starts one: a Ray head sends requests to addresses outside the machine."""

import logging
import signal
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import ray
from ray._private import services, state

from orchestrator_workers.protocol.errors import OrchestratorError, UsageError, first_line

_HOW_TO_START = (
    "Start one with `ray start --head`, or name one with RAY_ADDRESS or ray_address= (--ray-address), or call "
    "ray.init() yourself first."
)
_lock = threading.RLock()
_holders: dict[str, set["Session"]] = {}
"""By connection that we opened."""


def _connection() -> str | None:
    return ray.get_runtime_context().get_worker_id() if ray.is_initialized() else None


def find(address: str | None) -> str | None:
    """The address to join, or None if this process has joined a cluster already."""
    if ray.util.client.ray.is_connected():
        raise UsageError("Ray Client is not supported. Run on a node of the cluster, for instance as a Ray job.")
    if ray.is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", joined) and _resolve(address) != joined:
            raise UsageError(f"ray_address is {address}, but this process has already joined the cluster at {joined}.")
        return None
    found = _resolve(address)
    try:  # Ray itself would try a dead address for minutes.
        parts = urlsplit(f"//{found}")
        socket.create_connection((parts.hostname, parts.port or 0), timeout=5).close()
    except (OSError, ValueError) as error:
        raise UsageError(f"No Ray cluster answers at {found} ({error}). {_HOW_TO_START}") from error
    return found


def _resolve(address: str | None) -> str:
    try:
        given = services.get_ray_address_from_environment("auto", None) if address in (None, "auto") else address
        found = None if "://" in given else services.canonicalize_bootstrap_address(given)
    except ConnectionError as error:
        raise UsageError(f"No Ray cluster is running here. {_HOW_TO_START}") from error
    except (OSError, ValueError) as error:
        raise UsageError(f"The Ray address must be HOST:PORT ({first_line(error)}).") from error
    if found is None:
        raise UsageError(f"The Ray address must be the HOST:PORT of a running head, not {given!r}. {_HOW_TO_START}")
    return found


class Session:
    """A hold on this process's connection. One that we opened ends with its last holder; any other is left alone."""

    def __init__(self, address: str | None) -> None:
        with _lock:
            if found := find(address):
                _join(found)
                _holders[_connection() or ""] = set()
            self._connection = _connection() or ""
            _holders.get(self._connection, set()).add(self)

    @property
    def connected(self) -> bool:
        """Ask before each use of Ray: after a `ray.shutdown()`, most of its calls would start a new cluster."""
        return _connection() == self._connection

    def check(self) -> None:
        if not self.connected:
            raise OrchestratorError("The connection to Ray was shut down while the ranks were in use.")

    def free(self) -> dict[str, dict[str, float]]:
        """What nobody has reserved, by living node."""
        self.check()
        return state.available_resources_per_node()

    def totals(self) -> dict[str, dict[str, float]]:
        self.check()
        return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}

    def close(self) -> None:
        with _lock:
            if self in (holders := _holders.get(self._connection, set())):
                holders.remove(self)
                if not holders and self.connected:
                    ray.shutdown()


def _join(address: str) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:  # A wrong token, version or node each has its own type.
        ray.shutdown()
        raise UsageError(f"Cannot join the Ray cluster at {address}: {error}") from error
    finally:
        with suppress(ValueError, TypeError):  # Ray replaces the handler, but only from the main thread.
            signal.signal(signal.SIGTERM, handler)
