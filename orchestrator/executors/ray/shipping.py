"""Brings the controller's files to other nodes through Ray: a model, weight updates and the user's code."""

import asyncio
import importlib.util
import os
import sysconfig
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator_workers.fingerprint import Identify
from orchestrator_workers.protocol import messages as m

from .depot import File, listing
from .seat import Lost, Seat
from .supervisor import CHUNK_BYTES

_CHUNKS_IN_FLIGHT = 4
_MOST_FILES = 20_000
_MOST_DATA_BYTES = 16 << 20
_CODE = (".py", ".so")


class _Load(NamedTuple):
    root: str
    files: tuple[File, ...]
    parcel: str | None = None


class Shipper:
    """Each load crosses the network once for a node, and not at all if the node sees the same files."""

    def __init__(self) -> None:
        self._copies: dict[_Load, dict[Seat, str]] = defaultdict(dict)
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def command(self, seat: Seat, command: Identify | m.Load | m.UpdateWeights) -> Any:
        await self._delete_outdated()
        if isinstance(command, m.UpdateWeights):
            return replace(command, weights=await self._parcel(seat, command.weights))
        model = command.source.model
        if isinstance(model, m.ParcelAddress):
            model = await self._parcel(seat, model)
        else:
            model = replace(model, folder=await self._bring(seat, await asyncio.to_thread(_model_files, model.folder)))
        return replace(command, source=replace(command.source, model=model))

    async def module(self, seat: Seat, name: str) -> list[str]:
        """The folders in which that node now finds this top-level module. There are none for an installed library."""
        return [await self._bring(seat, load) for load in await asyncio.to_thread(_module_files, name)]

    async def _parcel(self, seat: Seat, parcel: m.ParcelAddress) -> m.ParcelAddress:
        load = _parcel_file(parcel.path)
        return m.ParcelAddress(os.path.join(await self._bring(seat, load), load.files[0].name))

    async def _bring(self, seat: Seat, load: _Load) -> str:
        if not load.parcel and await _ask(seat, "holds", load.root, load.files):
            return load.root
        async with self._turns[seat.site.node]:
            copies = self._copies[load]
            for lost in [other for other in copies if other.lost]:
                del copies[lost]
            if seat not in copies:
                folder = await _ask(seat, "make", Path(load.root).name)
                near = [own for other, own in copies.items() if other.site.view == seat.site.view]
                try:
                    if not (near and await _ask(seat, "link", folder, near[0], [file.name for file in load.files])):
                        await _upload(seat, folder, load)
                except OSError:
                    with suppress(Lost):
                        await _ask(seat, "delete", folder)
                    raise
                copies[seat] = folder
            return copies[seat]

    async def _delete_outdated(self) -> None:
        """Weight updates that later ones have replaced."""
        for load in [load for load in self._copies if load.parcel and not _still_open(load)]:
            for seat, folder in self._copies.pop(load, {}).items():
                with suppress(Lost):
                    await _ask(seat, "delete", folder)


async def _ask(seat: Seat, *request: Any) -> Any:
    if isinstance(answer := await seat.call("depot", *request), OSError):
        raise answer
    return answer


async def _upload(seat: Seat, folder: str, load: _Load) -> None:
    chunks, sent = _chunks(load), deque[asyncio.Task[None]]()
    try:
        while chunk := await asyncio.to_thread(lambda: next(chunks, None)):
            sent.append(asyncio.create_task(_ask(seat, "write", folder, chunk)))
            if len(sent) == _CHUNKS_IN_FLIGHT:
                await sent.popleft()
        while sent:
            await sent.popleft()
    finally:
        await asyncio.gather(*sent, return_exceptions=True)


def _chunks(load: _Load) -> Iterator[list[tuple[str, int, bytes]]]:
    chunk, size = [], 0
    for file in load.files:
        with open(Path(load.root, file.name), "rb") as opened:
            for offset in range(0, file.size or 1, CHUNK_BYTES):
                chunk.append((file.name, offset, data := opened.read(CHUNK_BYTES)))
                if (size := size + len(data)) >= CHUNK_BYTES:
                    yield chunk
                    chunk, size = [], 0
    if chunk:
        yield chunk


def _parcel_file(path: str) -> _Load:
    """A later parcel may get the same path, but not the same inode."""
    (root, name), stat = os.path.split(path), os.stat(path)
    return _Load(root, (File(name, stat.st_size, stat.st_ino),), path)


def _still_open(load: _Load) -> bool:
    try:
        return _parcel_file(load.parcel or "") == load
    except OSError:
        return False


def _model_files(folder: str) -> _Load:
    from orchestrator_workers.models.pretrained import weight_files  # It imports transformers.

    paths = {*Path(folder).glob("*.json"), *Path(folder).glob("*.py"), *weight_files(folder)}
    return _Load(folder, listing(folder, sorted(os.path.relpath(path, folder) for path in paths if path.is_file())))


def _module_files(name: str) -> list[_Load]:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    places = [] if spec is None else spec.submodule_search_locations or [spec.origin or ""] * spec.has_location
    loads = []
    for place in map(Path, map(os.path.abspath, places)):
        installed = place.is_relative_to(sysconfig.get_path("stdlib")) or any(place.parent.glob("*.dist-info"))
        if place.exists() and not installed:
            files = listing(str(place.parent), _package_files(place) if place.is_dir() else [place.name])
            files = tuple(file for file in files if file.name.endswith(_CODE) or file.size <= _MOST_DATA_BYTES)
            if place.is_file() or any(file.name.endswith(_CODE) for file in files):
                loads.append(_Load(str(place.parent), files))
    return loads


def _package_files(package: Path) -> list[str]:
    """A folder without `__init__.py` may be any folder of the project, so only its code is taken."""
    regular, found, seen = (package / "__init__.py").exists(), [], 0
    for folder, folders, names in os.walk(package, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        paths = [Path(folder, name) for name in sorted(names) if name[0] != "." and (regular or name.endswith(_CODE))]
        found += [str(path.relative_to(package.parent)) for path in paths if path.is_file()]
        if (seen := seen + len(names) + len(folders)) > _MOST_FILES:
            return []  # A checkout of a large library, which the nodes must have themselves.
    return found
