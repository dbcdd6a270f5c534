"""What is particular to Ray, on a real cluster. The GPUs here are Ray's logical ones."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from clusters import free_port
from faults import PLAN, Net, Script, graph_set, is_gone, wait_for
from orchestrator import Orchestrator, OrchestratorError, RankError, UsageError

ray = pytest.importorskip("ray")
X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
LINEAR = nn.Linear(8, 8).requires_grad_(False)
RAY = {"executor": "ray", "device": "cpu"}


def groups():
    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


def actors():
    return [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]


def seat(ranks, name):
    return next(c.process.seat for c in ranks.thread.fleet.connections if c.name == name)


def python(code, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | options.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], env=environment, **pipes, **options)


@pytest.fixture
def cluster(cluster):
    """Whatever a test does, nothing of ours is left, and the caller's own connection is still open."""
    wait_for(lambda: ray.available_resources().get("CPU") == 6)
    yield cluster
    assert ray.is_initialized()
    wait_for(lambda: not groups() and not actors())


@pytest.fixture
def group(cluster):
    """The caller's own, with a CPU on each node."""
    group = ray.util.placement_group([{"CPU": 1}] * 2, strategy="STRICT_SPREAD")
    yield group
    ray.util.remove_placement_group(group)


def test_replicas_stay_on_a_node_and_a_killed_actor_is_replaced(cluster, tmp_path):
    model = Net(Script(tmp_path)).requires_grad_(False)
    with Orchestrator(model, tp=2, dp=2, tp_plan=PLAN, **RAY) as ranks:
        step, before = ranks.capture((X,), batch=[4]), ranks.pids
        assert len(groups()) == 1 and len(actors()) == 4
        wait_for(lambda: ray.available_resources()["CPU"] == 2)
        nodes = [seat(ranks, name).site.node for name in before]
        assert nodes[0] == nodes[1] == ray.get_runtime_context().get_node_id() != nodes[2] == nodes[3]
        assert [c.process.local for c in ranks.thread.fleet.connections] == [True, True, False, False]
        assert ranks.apply(lambda _: os.getpid()) == before
        assert {psutil.Process(pid).nice() for pid in before.values()} == {psutil.Process().nice()}
        assert not [c for pid in before.values() for c in psutil.Process(pid).net_connections()]

        # With their actors stopped, ranks on this node still answer: Ray is not on the way to them.
        supervisors = [psutil.Process(before[name]).parent() for name in ("rank_0_dp_0", "rank_1_dp_0")]
        [supervisor.suspend() for supervisor in supervisors]
        torch.testing.assert_close(step.on(0).submit(X).result(8), model(X))
        [supervisor.resume() for supervisor in supervisors]

        # The other node sees the same file, so it needs no copy.
        assert set(ranks.apply(lambda _: sys.modules["faults"].__file__).values()) == {sys.modules["faults"].__file__}
        for victim in ("rank_0_dp_0", "rank_1_dp_1"):
            futures = [step.submit(X + i) for i in range(50)]
            ray.kill(seat(ranks, victim).actor)
            torch.testing.assert_close([future.result() for future in futures], [model(X + i) for i in range(50)])
            wait_for(lambda victim=victim: is_gone(before[victim]) and ranks.pids[victim] != before[victim])
            assert graph_set(ranks) == ["batch=4: full"]
            assert ranks.report().failures[-1].startswith(victim)
        assert [name for name, pid in ranks.pids.items() if pid != before[name]] == ["rank_0_dp_0", "rank_1_dp_1"]
        torch.testing.assert_close([step.on(0)(X), step.on(1)(X)], [model(X)] * 2)
        pids = ranks.pids
    assert all(map(is_gone, pids.values()))


def test_nodes_that_join_are_used_and_a_lost_one_costs_only_its_replica(cluster):
    def visible(ranks):
        return list(ranks.apply(lambda _: os.environ["CUDA_VISIBLE_DEVICES"]).values())

    def node(devices, **more):
        count = devices.count(",") + 1
        nodes.append(cluster.add_node(2, gpus=count, environment={"CUDA_VISIBLE_DEVICES": devices, **more}))

    uuid, nodes = "GPU-8f6d2c1e-0b7a-4c55-9d3e-52a1f0e4b6c7", []
    try:
        with ThreadPoolExecutor() as threads:
            starting = threads.submit(Orchestrator, LINEAR, dp=3, gpus_per_rank=1, **RAY)
            wait_for(lambda: groups() and groups()[0]["state"] == "PENDING")
            node("10,3", RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1")
            node(uuid)
        with starting.result() as ranks:
            step, before = ranks.capture((X,), batch=[4]), visible(ranks)
            assert before in (["3", "10", uuid], [uuid, "3", "10"])
            lost = before.index(uuid)
            futures = [step.submit(X + i) for i in range(50)]
            cluster.remove_node(nodes[1])
            torch.testing.assert_close([future.result() for future in futures], [LINEAR(X + i) for i in range(50)])
            with pytest.raises(RankError, match=r"need 1 CPU and 1 GPU.* no room") as caught:
                step.on(lost)(X)
            assert caught.value.rank == f"rank_0_dp_{lost}"
            other = ranks.capture((X,), batch=[2])
            assert visible(ranks) == ["3", "10"]

            node("6")
            wait_for(lambda: len(ranks.pids) == 3)
            assert graph_set(ranks) == ["batch=4: full", "batch=2: full"]
            assert visible(ranks)[lost] == "6"
            torch.testing.assert_close(other.on(lost)(X[:2]), LINEAR(X[:2]))
        cluster.remove_node(nodes[0])
        wait_for(lambda: ray.cluster_resources().get("GPU") == ray.available_resources().get("GPU") == 1)
        with Orchestrator(LINEAR, dp=2, gpus_per_rank=0.5, **RAY) as ranks:
            assert visible(ranks) == ["6", "6"]
    finally:
        for one in nodes:
            cluster.remove_node(one)
        wait_for(lambda: sum(one["Alive"] for one in ray.nodes()) == 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dp": 7}, r"7 rank\(s\) need 7 CPU \(1 CPU each\).* in 1 s.* 2 node\(s\): 3 CPU free of 3 CPU"),
        ({"device": "cuda"}, "need 1 CPU and 1 GPU.* free of 3 CPU and 0 GPU"),
    ],
)
def test_a_request_without_room_says_what_it_needed_and_what_there_was(cluster, options, message):
    with pytest.raises(OrchestratorError, match=message):
        Orchestrator(LINEAR, placement_timeout_s=1, **RAY | options)
    assert not groups()


def test_the_callers_group_is_used_and_kept(group):
    plan = {"tp": 2, "tp_plan": {"0": "colwise_rep"}, "placement_group": group}
    with pytest.raises(OrchestratorError, match=r"4 rank\(s\) need 4 CPU.* bundles are"):
        Orchestrator(nn.Sequential(LINEAR), dp=2, **plan, **RAY)
    model = nn.Sequential(LINEAR)
    model.register_buffer("table", torch.zeros(6_000_000))
    with Orchestrator(model, **plan, **RAY) as ranks:
        for _ in range(4):  # Each crosses to the other node in several chunks, and takes the place of the last.
            ranks.update_weights({"table": model.table.normal_()})
            assert all(torch.equal(own, model.table) for own in ranks.apply(lambda module: module.table).values())
        new = Path(ranks.thread.run(lambda: seat(ranks, "rank_1").call("depot", "make", "new")))
        assert 2 <= len([path for path in new.parents[1].rglob("*") if path.is_file()]) <= 3
        assert seat(ranks, "rank_0").site.node != seat(ranks, "rank_1").site.node
        torch.testing.assert_close(ranks.capture((X,), strict=True)(X), LINEAR(X))
        with pytest.raises(OrchestratorError, match="room for 0 more"):
            ranks.add_replica()
        assert len(groups()) == 1
    assert [one["state"] for one in groups()] == ["CREATED"]


def test_an_actor_can_own_ranks_and_they_go_when_it_dies(group):
    @ray.remote(num_cpus=1)
    class Stage:
        def start(self, model, x):
            self.ranks = Orchestrator(model, executor="ray", device="cpu")
            return self.ranks.capture((x,))(x), self.ranks.pids["rank_0"]

    inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0)
    stages = [Stage.options(scheduling_strategy=inside).remote(), Stage.remote()]
    results = ray.get([stage.start.remote(LINEAR, X) for stage in stages], timeout=200)
    torch.testing.assert_close([y for y, _ in results], [LINEAR(X)] * 2)
    assert len(groups()) == 2  # The first found room in the group that it runs in.
    [ray.kill(stage) for stage in stages]
    wait_for(lambda: all(is_gone(pid) for _, pid in results) and len(groups()) == 1)


def test_a_driver_leaves_its_own_connection_and_its_death_takes_everything(cluster, tmp_path):
    script = Script(tmp_path)
    script.arm("stall holding the lock", "rank_0_dp_1")
    code = f"""
        import contextlib, ray, torch
        from faults import Net, Script
        from orchestrator import Orchestrator, OrchestratorError
        with contextlib.suppress(OrchestratorError):
            Orchestrator(torch.nn.Identity(), dp=99, executor="ray", placement_timeout_s=0.1)
        assert not ray.is_initialized()
        ranks = Orchestrator(Net(Script({str(tmp_path)!r})), dp=2, executor="ray", device="cpu", cpus_per_rank=2)
        print(*ranks.pids.values(), flush=True)
        ranks.capture((torch.ones(2, 8),))
    """
    with python(code) as driver:
        line = driver.stdout.readline()
        assert line[0].isdigit(), line + driver.stdout.read()
        pids = list(map(int, line.split()))
        wait_for(lambda: script.fired)
        copies = [m.path for m in psutil.Process(pids[1]).memory_maps() if "/orchestrator-" in m.path]
        assert len(groups()) == 1 and copies
        driver.send_signal(signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, pids)) and not any(map(os.path.exists, copies)))


def test_no_cluster_is_ever_started():
    code = f"""
        import os, psutil, ray
        from orchestrator import UsageError
        from orchestrator.executors.ray.session import Session
        for address in ("127.0.0.1:{free_port()}", "local", "ray://127.0.0.1:1"):
            for os.environ["RAY_ADDRESS"], option in ((address, None), ("", address)):
                try:
                    Session(option)
                except UsageError as error:
                    print(error)
        assert not ray.is_initialized() and not psutil.Process().children()
    """
    with python(code) as run:
        lines = run.stdout.read().splitlines()
    assert run.returncode == 0 and len(lines) == 6 and all("ray start --head" in line for line in lines), lines


def test_the_test_cluster_keeps_to_loopback(cluster):
    family = psutil.Process().children(recursive=True)
    ends = [
        end.ip
        for one in family
        if not is_gone(one.pid)
        for c in one.net_connections()
        for end in (c.laddr, c.raddr)
        if end
    ]
    assert ends and {ip.removeprefix("::ffff:") for ip in ends} <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executor": "spawn", "gpus_per_rank": 1}, 'needs executor="ray"'),
        ({"gpus_per_rank": 1.5}, "from 0.001 to 1"),
        ({"cpus_per_rank": 0}, "cpus_per_rank must be"),
        ({"device": "cuda:1"}, "Ray picks the GPUs"),
        ({"placement_group": "mine"}, "must be a Ray placement group"),
        ({"placement_timeout_s": 0}, "positive number"),
        ({"ray_address": "127.0.0.1:1"}, "already joined"),
    ],
)
def test_bad_options_are_refused(cluster, options, message):
    with pytest.raises(UsageError, match=message):
        Orchestrator(LINEAR, **RAY | options)
