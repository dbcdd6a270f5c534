"""The controller's own processor time for one capture transaction, with SIMULATED ranks.

python tests/benchmarks/controller.py [--ranks 8 64 256 1024] [--tp 8]

The fleet, the transaction, the watchdog and the sockets are the real ones. The ranks are not: one process answers for
all of them at once, with votes of a realistic size. Neither Ray nor a model takes part.
"""

import argparse
import asyncio
import multiprocessing
import resource
import selectors
import socket
import statistics
import time
from dataclasses import dataclass

from orchestrator.config import Options
from orchestrator.fleet import Fleet
from orchestrator.ladder import Policy
from orchestrator_workers import fingerprint
from orchestrator_workers.protocol import messages as m
from orchestrator_workers.protocol.channel import Channel
from orchestrator_workers.protocol.votes import Collective, Findings, Order, Phase, Vote

BUCKETS = tuple((("batch", 2**power),) for power in range(8))
CALLS = 56
COLLECTIVES = {
    bucket: tuple(
        Collective(f"all_reduce(sum) of bfloat16[{bucket[0][1]}, 1024]", f"model.py:{n}") for n in range(CALLS)
    )
    for bucket in BUCKETS
}


def simulate(sockets):
    selector, names = selectors.DefaultSelector(), {}
    for connection in sockets:
        selector.register(connection, selectors.EVENT_READ, Channel(connection))
    answers = {
        fingerprint.Identify: fingerprint.take(),
        m.Load: m.Loaded(0, None, False),
        m.Define: m.Defined(BUCKETS, False),
    }
    while True:
        for key, _ in selector.select():
            channel = key.data
            try:
                message = channel.receive()
            except (EOFError, OSError):
                return
            if isinstance(message, m.Ping):
                channel.send(m.Pong(moved=True, waiting=False))
                continue
            number, command = message
            answer = answers.get(type(command))
            if isinstance(command, m.Assign):
                names[channel] = command.rank.name
            elif isinstance(command, m.Shutdown):
                continue
            elif isinstance(command, Order):
                for bucket in BUCKETS if command.phase is not Phase.COMMIT else ():
                    channel.send(m.Working(bucket))
                calls = COLLECTIVES if command.phase is Phase.REHEARSE else {}
                findings = dict.fromkeys(BUCKETS, Findings()) if command.phase is Phase.VERIFY else {}
                answer = Vote(names[channel], command.attempt, command.phase, collectives=calls, findings=findings)
            channel.send(m.Answer(number, answer))


@dataclass
class SimulatedProcess:
    commands: socket.socket
    control: socket.socket
    pid, place, local = 0, m.Place("cpu", 1), True

    def alive(self):
        return True

    async def provide(self, command):
        return command

    async def end(self, grace_s=0):
        return "it was simulated"


class SimulatedExecutor:
    async def reserve(self, ranks):
        ours, theirs = zip(*(socket.socketpair() for _ in range(2 * len(ranks))), strict=True)
        self._ours = iter(ours)
        self._ranks = multiprocessing.get_context("fork").Process(target=simulate, args=(theirs,), daemon=True)
        self._ranks.start()
        for connection in theirs:
            connection.close()

    async def start(self, rank):
        return SimulatedProcess(next(self._ours), next(self._ours))

    async def close(self):
        self._ranks.kill()
        self._ranks.join()


async def cost_s(tp, dp, repeats):
    source = m.Source(m.ParcelAddress(""), None, None, 0)
    fleet, costs = Fleet(source, Options(tp=tp, dp=dp), SimulatedExecutor(), 0), []
    try:
        await fleet.start()
        for _ in range(repeats):
            start = time.process_time()
            program = await fleet.add(m.ModuleSpec("forward", b"", (), BUCKETS), Policy(strict=True), asyncio.Event())
            costs.append(time.process_time() - start)
            assert [bucket.mode for bucket in program.buckets()] == ["full"] * len(BUCKETS)
        assert len(fleet.connections) == tp * dp and not fleet.router.failures
    finally:
        await fleet.close()
    return statistics.median(costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 256, 512, 1024])
    parser.add_argument("--tp", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print(f"SIMULATED ranks, tp={arguments.tp}, {len(BUCKETS)} buckets of {CALLS} collectives")
    print(f"{'ranks':>6} {'controller ms':>14} {'ms a rank':>10}")
    for ranks in arguments.ranks:
        tp = min(arguments.tp, ranks)
        ms = asyncio.run(cost_s(tp, ranks // tp, arguments.repeats)) * 1e3
        print(f"{ranks // tp * tp:>6} {ms:>14.1f} {ms / (ranks // tp * tp):>10.3f}")


if __name__ == "__main__":
    main()
