import os
import signal

import pytest
import torch

import clusters

clusters.isolate()
HAS_GPU = torch.cuda.device_count() > 0
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--all-on-ray", action="store_true", help="run every test that takes an executor under Ray too")


def pytest_configure(config):
    config.addinivalue_line("markers", "on_ray(**parameters): these cases run under Ray even without --all-on-ray")


def pytest_collection_modifyitems(config, items):
    def left_out(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if given.get("executor") != "ray":
            return False
        if given.get("device") == "cuda":  # The test cluster has no real GPUs.
            return True
        chosen = any(all(given[name] == one for name, one in m.kwargs.items()) for m in item.iter_markers("on_ray"))
        return not chosen and not config.getoption("--all-on-ray")

    config.hook.pytest_deselected(items=list(filter(left_out, items)))
    items[:] = [item for item in items if not left_out(item)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def cluster():
    """Two nodes of three CPUs, with this process on the first. So tp=2, dp=2 puts replica 1 on the other."""
    ray = pytest.importorskip("ray")
    with clusters.Cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        for _ in range(2):
            cluster.add_node(cpus=3)
        patch.setenv("RAY_ADDRESS", cluster.address)
        handler = signal.getsignal(signal.SIGTERM)
        ray.init(logging_level="ERROR")
        signal.signal(signal.SIGTERM, handler)  # With Ray's, it would end one test and not the run.
        yield cluster
        ray.shutdown()


@pytest.fixture(scope="module", params=["spawn", "ray"])
def executor(request):
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return request.param
