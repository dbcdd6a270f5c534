"""Gives each rank a seat on the cluster, and a new one when that is lost."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import ray
from ray.util.placement_group import PlacementGroup

from orchestrator_workers.protocol.errors import OrchestratorError, RankError, UsageError
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.messages import Place

from ...config import Options
from ..base import NoRoom
from . import layout
from .process import RayProcess
from .reservations import POLL_S, Reservations, Slot
from .seat import Lost, Seat
from .session import Session, find
from .shipping import Shipper
from .supervisor import Site, view

_MOVE_S = 2
"""Ray moves a lost node's bundles at once if there is room for them."""
_LEAST_START_S = 60


class RayExecutor:
    def __init__(self, options: Options) -> None:
        if not isinstance(options.placement_group, PlacementGroup | None):
            raise UsageError(f"placement_group must be a Ray placement group, not {options.placement_group!r}.")
        joined = find(options.ray_address) is None
        # Only the caller's own thread knows the task that it runs in.
        self._callers_group = options.placement_group or (ray.util.get_current_placement_group() if joined else None)
        self._options, self._shipper = options, Shipper()
        self._session: Session | None = None
        self._room: Reservations | None = None
        self._seats: dict[Rank, Seat] = {}
        self._opened: set[Seat] = set()
        self._idle_cpus: dict[str, float] = {}

    async def reserve(self, ranks: Sequence[Rank]) -> None:
        room = self._room or await self._connect(len(ranks))
        if ranks[0] in self._seats:
            return await self._replace_lost(ranks, room.timeout_s)
        slots = await room.take(len(ranks))
        try:
            seats = await self._open(slots, room.timeout_s)
        except BaseException:
            room.give_back(slots)
            raise
        # Neighbouring bundles need not share a node, and only an actor knows its GPU.
        seats.sort(key=lambda seat: (seat.site.view != self._view, seat.site.node, _by_number(seat.site.gpus)))
        self._seats.update(
            zip(ranks, layout.arrange(seats, lambda seat: seat.site.node, self._options.tp), strict=True)
        )

    async def release(self, ranks: Sequence[Rank]) -> None:
        assert self._room
        seats = [self._seats.pop(rank) for rank in ranks if rank in self._seats]
        for seat in seats:
            seat.close()
        self._room.give_back([seat.slot for seat in seats])

    async def start(self, rank: Rank) -> RayProcess:
        with suppress(Lost):  # The actor may have died unnoticed.
            return await self._start(rank)
        try:
            return await self._start(rank)
        except Lost as why:
            raise RankError(f"{rank.name} could not be started: {why}\n{self._seats[rank].cause}", rank.name) from why

    def keep_spare(self, modules: Sequence[str]) -> None:
        """There is no telling on which node it would be needed."""

    async def close(self) -> None:
        for seat in self._opened:
            seat.close()
        await asyncio.gather(*(seat.watching for seat in self._opened))
        try:
            if self._room:
                self._room.close()
        finally:
            if self._session:
                self._session.close()

    async def _connect(self, ranks: int) -> Reservations:
        options, group = self._options, self._callers_group
        session = self._session = Session(options.ray_address)
        self._view = view()
        offered = options.placement_group.bundle_specs if options.placement_group else session.totals().values()
        on_gpus = options.device == "cuda" or (options.device == "auto" and any("GPU" in one for one in offered))
        need = {"CPU": float(options.cpus_per_rank or 1), "GPU": float(options.gpus_per_rank or on_gpus)}
        need = {name: each for name, each in need.items() if each}
        self._idle_cpus = {node: free.get("CPU", 0) for node, free in session.free().items()}
        in_worker = ray.get_runtime_context().worker.mode == ray.WORKER_MODE
        self._room = Reservations(session, need, options.tp, options.placement_timeout_s, in_worker)
        if group:
            await self._room.borrow(group, ranks, required=options.placement_group is not None)
        return self._room

    async def _start(self, rank: Rank) -> RayProcess:
        await self._replace_lost([rank], _MOVE_S)
        seat = self._seats[rank]
        return await RayProcess(seat, self._place(seat.site), seat.site.view == self._view, self._shipper).start()

    async def _replace_lost(self, ranks: Sequence[Rank], patience_s: float) -> None:
        lost = [rank for rank in ranks if self._seats[rank].lost]
        try:
            seats = await self._open([self._seats[rank].slot for rank in lost], patience_s)
        except OrchestratorError as error:
            error.rank = lost[0].name
            raise
        self._seats.update(zip(lost, seats, strict=True))

    async def _open(self, slots: Sequence[Slot], patience_s: float) -> list[Seat]:
        """`patience_s` is for bundles that are on no node. An actor that has its place may take longer to start."""
        assert self._session and self._room
        room, start_s = self._room, max(self._room.timeout_s, _LEAST_START_S)
        seats = [Seat(self._session, slot, room.need, self._options.timeout_s) for slot in slots]
        self._opened = {seat for seat in self._opened if not seat.watching.done()}.union(seats)
        placed_at = unplaced_at = time.monotonic()
        try:
            while waiting := [seat.slot for seat in seats if seat.lost or not seat.located]:
                for seat in (seat for seat in seats if seat.lost):
                    advice = "Every node needs this package and the same Python."
                    raise OrchestratorError(f"Ray could not start a rank's actor. {advice}\n{seat.cause or seat.lost}")
                if len(await asyncio.to_thread(room.nodes_of, waiting)) == len(waiting):
                    placed_at = time.monotonic()
                else:
                    unplaced_at = time.monotonic()
                if unplaced_at - placed_at > patience_s or placed_at - unplaced_at > start_s:
                    raise NoRoom(room.shortage(len(waiting), patience_s if unplaced_at > placed_at else start_s))
                await asyncio.sleep(POLL_S)
        except BaseException:
            for seat in seats:
                seat.close()
            raise
        return seats

    def _place(self, site: Site) -> Place:
        options = self._options
        counts = Counter(key for seat in self._seats.values() for key in (seat.site.node, seat.site.machine))
        # Like spawn, share out the cores; but only those that no other work had reserved.
        share = min(self._idle_cpus.get(site.node, 0) / counts[site.node], site.cores / counts[site.machine])
        threads = options.threads or max(1, int(options.cpus_per_rank or share))
        if site.gpus and (options.device == "cuda" or (options.device == "auto" and site.has_cuda)):
            device, sharing = "cuda:0", math.floor(1 / (options.gpus_per_rank or 1) + 1e-6)
        else:
            device, sharing = "cpu", counts[site.machine]
        return Place(device, threads, sharing, site.node, site.address, site.interface)


def _by_number(gpus: Sequence[str]) -> list[tuple[int, str]]:
    return [(len(name), name) for name in gpus]
