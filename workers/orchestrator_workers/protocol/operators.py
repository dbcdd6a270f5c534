"""What counts as the same operator on two ranks, given a bucket's file from each."""

from collections.abc import Mapping
from typing import Any

Key = tuple[str, str]

# With a size of one, or another remainder, torch copies where it would have viewed, and picks another product.
_LAYOUT = {"clone", "copy_", "_unsafe_view", "constant_pad_nd", "empty", "empty_like", "squeeze_", "unsqueeze_"}
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm"}


def comparable(bucket: Mapping[str, Any], kind: str, uneven: bool) -> list[tuple[Key, int]]:
    """The "operators" or "collectives" that all ranks must share, each with its place in the file.

    Shapes and numbers never count, nor does what runs inside a break, or what sharding itself adds.
    """
    sites, kept = bucket["sites"], list[tuple[Key, int]]()
    # Nodes may keep the code in different folders.
    lines = [site.get("same_as", site["where"].rpartition("/")[2]) for site in sites]
    for place, entry in enumerate(bucket[kind]):
        name, site = entry["name"], entry["site"]
        if kind == "operators":
            if entry.get("in_break") or (sites[site]["by_plan"] and not name.startswith("orchestrator.")):
                continue
            if uneven and name.startswith("aten."):
                short = name.split(".")[1]
                # A bias is fused into a product only when the input is contiguous.
                bias = short in ("add", "add_") and bool(kept) and kept[-1][0] == ("product", lines[site])
                if short in _LAYOUT or bias:
                    continue
                name = "product" if short in _PRODUCTS else name
        kept.append(((name, lines[site]), place))
    return kept
