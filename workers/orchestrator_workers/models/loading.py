"""Builds one rank's shard from a folder, a module or a factory."""

import random
import zlib
from collections.abc import Callable

import numpy
import torch
from torch import Tensor, nn

from ..capture.attributes import Attributes
from ..parallel.plan import lay_out
from ..parallel.shard import Shard
from ..protocol.errors import UsageError
from ..protocol.grid import Rank
from ..protocol.messages import ParcelAddress, Pretrained, Source
from ..protocol.wire import open_parcel


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def build(parcel: ParcelAddress, seed: int) -> tuple[nn.Module, bool]:
    """The user's whole module, and whether a factory made it."""
    given = open_parcel(parcel)
    if isinstance(given, nn.Module):
        return given, False
    seed_everything(seed)
    made = given()
    if not isinstance(made, nn.Module):
        raise UsageError(f"The model function returned a {type(made).__name__}, not an nn.Module.")
    return made, True


def checksum(model: nn.Module) -> int:
    total = 0
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.layout == torch.strided:
            total = zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, total)
    return total


def load(source: Source, rank: Rank, device: torch.device) -> tuple[Shard, int | None]:
    """The shard, and for a factory the checksum of what it built."""
    dtype = getattr(torch, source.dtype) if source.dtype else None
    read: Callable[[str, Tensor], Tensor]
    made = None
    if isinstance(source.model, Pretrained):
        model, read = _pretrained(source.model, dtype, source.seed, device)
        dtype = None  # The skeleton already has the right type for each tensor.
    else:
        model, by_factory = build(source.model, source.seed)
        made = checksum(model) if by_factory else None
        read = _as_it_is

    def type_of(tensor: Tensor) -> torch.dtype:
        return dtype if dtype and tensor.is_floating_point() else tensor.dtype

    shard = Shard(model, lay_out(model, source.tp_plan, rank.tp), rank.tp_rank)
    placed = set()

    def place(part: Tensor, old: Tensor) -> Tensor:
        # Always a copy: a slice would keep the whole tensor alive, and a mapped file can change under us.
        own = torch.empty(part.shape, dtype=type_of(old), device=device).copy_(part)
        placed.add(own.untyped_storage())
        return own

    shard.slice(read, place)
    # The rest moves storage by storage, so tensors that were views of each other still are.
    moved: dict[tuple[torch.UntypedStorage, torch.dtype], Tensor] = {}
    weights = {parameter.untyped_storage() for parameter in model.parameters() if parameter.layout == torch.strided}
    for tensor in Attributes(model).tensors:
        if tensor.layout != torch.strided or tensor.is_quantized:
            continue
        storage = tensor.untyped_storage()
        # Weights may stay in the mapped parcel, shared by all ranks, but mapped memory cannot be resized.
        stays = storage in weights or storage.resizable()
        if storage in placed or (stays and tensor.device == device and tensor.dtype == type_of(tensor)):
            continue
        if (key := (storage, tensor.dtype)) not in moved:
            moved[key] = tensor.new_empty(0).set_(storage).to(device, type_of(tensor), copy=True)
        tensor.data = moved[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return shard, made


def _as_it_is(name: str, tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        raise UsageError(f"The model's {name!r} is on the meta device, so it has no values.")
    return tensor.detach()


def _pretrained(
    source: Pretrained, dtype: torch.dtype | None, seed: int, device: torch.device
) -> tuple[nn.Module, Callable[[str, Tensor], Tensor]]:
    from . import pretrained  # It imports transformers, which a rank with a plain module never needs.

    pretrained.transformers.logging.disable_progress_bar()
    pretrained.transformers.logging.set_verbosity_error()
    model = pretrained.skeleton(source, dtype)
    pretrained.compute_buffers(model, all_of_them=source.random_weights)
    if source.random_weights:
        return model, pretrained.random_weights(model, seed, device)
    weights = pretrained.stored_weights(source)
    pretrained.untie(model, weights)
    return model, lambda name, _: weights[name]
