"""Works out, from a plan in `transformers`' style names, which slice of each parameter each rank holds."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from torch import nn

from ..protocol.errors import UsageError
from .own_plans import own_plan

_PARTS = {"colwise": 1, "unit_colwise": 1, "packed_colwise": 2, "qkv_colwise": 3}
"""Styles that split the outputs and leave them split, and how many equal matrices are stacked in one."""
GATHERED = {"colwise_gather_output", "colwise_rep", "embedding_colwise"}
SPLIT_INPUT = {"rowwise_split_input", "rowwise_rep"}
_ROWWISE = {"rowwise", "embedding_rowwise", *SPLIT_INPUT}
REDUCED = {"moe_tp_experts", "all_reduce", *_ROWWISE}
_REPLICATED = {"replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params"}
_STYLES = {*_PARTS, *GATHERED, *REDUCED, *_REPLICATED}

_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_KV_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")
_HEAD_WIDTHS = ("head_dim", "attention_head_size", "head_size", "d_head")

Span = tuple[int, int]


@dataclass(frozen=True)
class Cut:
    """The part of a parameter that one rank holds."""

    dim: int = 0
    spans: tuple[Span, ...] = ()
    """Joined along `dim`. None at all means the whole parameter."""
    zero: bool = False
    """A bias that is added before a sum over ranks counts on the first rank only."""


@dataclass
class Layout:
    """The whole sharding of a model. Every list has one entry for each rank."""

    styles: dict[str, str] = field(default_factory=dict)
    cuts: dict[str, list[Cut]] = field(default_factory=dict)
    """By parameter name."""
    attributes: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    """Sizes that a module keeps as attributes, by module and attribute name."""
    blocks: list[str] = field(default_factory=list)
    """The smallest modules that take and give whole tensors."""
    by_user: bool = False


def split(size: int, parts: int) -> list[Span]:
    """As even as can be; the first parts are the larger."""
    edges = [part * (size // parts) + min(part, size % parts) for part in range(parts + 1)]
    return list(pairwise(edges))


def split_heads(heads: int, kv_heads: int, tp: int) -> list[tuple[Span, Span]]:
    """Each rank's query heads and KV heads. With more ranks than KV heads, several ranks hold the same one."""
    group = heads // kv_heads
    if tp <= kv_heads:
        return [((start * group, stop * group), (start, stop)) for start, stop in split(kv_heads, tp)]
    return [
        ((kv * group + start, kv * group + stop), (kv, kv + 1))
        for kv, (first, last) in enumerate(split(tp, kv_heads))
        for start, stop in split(group, last - first)
    ]


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer that stores its weight as [inputs, outputs]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def lay_out(model: nn.Module, plan: Mapping[str, str] | None, tp: int) -> Layout:
    """It needs only shapes, so the model may be on the meta device."""
    layout = Layout(_styles(model, plan) if plan or tp > 1 else {}, by_user=bool(plan))
    if tp == 1:
        return Layout()
    if not layout.styles:
        raise UsageError(
            f"tp={tp} needs a plan, and {type(model).__name__} has none. "
            'Pass one, such as tp_plan={"up": "colwise", "down": "rowwise"}, or use dp.'
        )
    parameters = dict(model.named_parameters(remove_duplicate=False))
    siblings: dict[str, dict[str, tuple[str, int]]] = defaultdict(dict)
    for name, style in layout.styles.items():
        if style in _PARTS or style in GATHERED or style in _ROWWISE:
            siblings[_parent(name)][name] = _weight_and_dim(model, parameters, name, style)
    joins: dict[str, list[Span]] = {}
    for parent, members in siblings.items():
        widths = {name: parameters[weight].shape[dim] for name, (weight, dim) in members.items()}
        for name, spans in _spans(model, parent, widths, layout, joins, tp).items():
            weight, dim = members[name]
            layout.cuts[weight] = [Cut(dim, own) for own in spans]
            rowwise = layout.styles[name] in _ROWWISE
            if f"{name}.bias" in parameters:
                cuts = [Cut(zero=rank > 0) if rowwise else Cut(0, own) for rank, own in enumerate(spans)]
                layout.cuts[f"{name}.bias"] = cuts
            for attribute in ("in_features", "nx") if rowwise else ("out_features", "nf"):
                if name != weight and hasattr(model.get_submodule(name), attribute):
                    layout.attributes[name, attribute] = [sum(b - a for a, b in own) for own in spans]
    layout.blocks = _blocks(layout.styles, set(parameters))
    return layout


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _styles(model: nn.Module, given: Mapping[str, str] | None) -> dict[str, str]:
    """The style of each module or parameter that the plan names, in the model's order."""
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters(remove_duplicate=False))]
    styles: dict[str, str] = {}
    for pattern, style in (given or _built_in_plan(model)).items():
        matches = list(filter(re.compile(re.escape(pattern).replace(r"\*", "[^.]+")).fullmatch, names))
        if given and not matches:
            raise UsageError(f"tp_plan names {pattern!r}, but {type(model).__name__} has no such module.")
        if matches and style not in _STYLES and not given:
            kind = type(model).__name__
            raise UsageError(f"The plan of {kind} uses the style {style!r}, which we lack. Pass a tp_plan, or use dp.")
        if matches and style not in _STYLES:
            raise UsageError(f"The plan for {pattern!r} is {style!r}, which is none of {', '.join(sorted(_STYLES))}.")
        styles |= dict.fromkeys(matches, style)
    # Gemma 3n's own plan splits these feed-forward blocks, though they threshold on the mean of all their features.
    whole = set() if given else {name for name, m in model.named_modules() if vars(m).get("activation_sparsity")}
    # Cohere's own plan splits the heads, but not the norm that has a weight for each of them.
    norms = (name for name, weight in model.named_parameters() if name.endswith(".q_norm.weight") and weight.ndim == 2)
    by_head = set() if given else {_parent(_parent(name)) for name in norms}
    gathering = {"colwise": "colwise_gather_output", "rowwise": "rowwise_split_input"}
    styles |= {name: gathering.get(style, style) for name, style in styles.items() if _parent(name) in by_head}
    split_up = (name for name in names if name in styles and _parent(name) not in whole)
    return {name: styles[name] for name in split_up if styles[name] not in _REPLICATED}


def _built_in_plan(model: nn.Module) -> dict[str, str]:
    from_model = dict(getattr(model, "_tp_plan", None) or {})
    # A head alone is no plan: every rank would run the whole body.
    plan = from_model if any("*" in pattern for pattern in from_model) else own_plan(model)
    return _experts_plan(model) | plan if plan else {}


def _experts_plan(model: nn.Module) -> dict[str, str]:
    """Newer plans leave the experts, which are most of such a model, to expert parallelism. We split each one."""
    plan: dict[str, str] = {}
    for name, module in model.named_modules():
        kind = [vars(module).get(flag) for flag in ("has_gate", "is_concatenated", "has_bias", "is_transposed")]
        plain = kind == [True, True, False, False] and not vars(module).get("has_post_expert_norm")
        if plain and dict(module.named_parameters()).keys() == {"gate_up_proj", "down_proj"}:
            plan |= {name: "moe_tp_experts", f"{name}.gate_up_proj": "packed_colwise", f"{name}.down_proj": "rowwise"}
    return plan


def _weight_and_dim(model: nn.Module, parameters: Mapping[str, nn.Parameter], name: str, style: str) -> tuple[str, int]:
    rowwise = style in _ROWWISE
    if name in parameters:
        return name, -1 if rowwise or parameters[name].ndim == 1 else -2
    module = model.get_submodule(name)
    flipped = isinstance(module, nn.Embedding) or is_transposed(module)
    if not (flipped or isinstance(module, nn.Linear)) or f"{name}.weight" not in parameters:
        kind = type(module).__name__
        raise UsageError(f"The plan makes {name!r} {style}, but it is a {kind}, not a plain linear or embedding layer.")
    return f"{name}.weight", int(rowwise != flipped)


def _size(module: object, names: tuple[str, ...]) -> int | None:
    return next((size for name in names if type(size := getattr(module, name, None)) is int), None)


def _spans(
    model: nn.Module, parent: str, widths: Mapping[str, int], layout: Layout, joins: dict[str, list[Span]], tp: int
) -> dict[str, list[tuple[Span, ...]]]:
    """Split the layers of one module, along whole heads if it has heads."""
    module = model.get_submodule(parent)
    parts = {name: _PARTS.get(layout.styles[name], 1) for name in widths}
    # torch's grouped matrix product takes only rows that are a multiple of 16 bytes.
    narrow = any(width // parts[name] % 8 or width // parts[name] < 8 * tp for name, width in widths.items())
    step = 8 if layout.styles.get(parent) == "moe_tp_experts" and not narrow else 1
    spans = {
        name: [(start * step, stop * step) for start, stop in split(width // parts[name] // step, tp)]
        for name, width in widths.items()
    }
    inner = {name: width // parts[name] for name, width in widths.items() if layout.styles[name] in _PARTS}
    outer = [name for name in widths if layout.styles[name] == "rowwise"]
    head_width = _size(module, _HEAD_WIDTHS)
    heads = _size(module, _HEAD_COUNTS)
    if inner and head_width and not heads:
        heads = (widths[outer[0]] if outer else max(inner.values())) // head_width
    if inner and heads:
        if tp > heads:
            raise UsageError(f"tp={tp} is impossible: {parent or 'the model'} has only {heads} attention heads.")
        head_width = head_width or max(inner.values()) // heads
        group = _size(module, ("num_key_value_groups",))
        narrowest = min(heads, min(inner.values()) // head_width)
        kv_heads = _size(module, _KV_HEAD_COUNTS) or (heads // group if group else narrowest)
        shares = split_heads(heads, kv_heads if kv_heads and heads % kv_heads == 0 else heads, tp)
        for name, width in (inner | {name: widths[name] for name in outer}).items():
            is_kv = kv_heads < heads and width == kv_heads * head_width
            if is_kv or width % heads == 0:
                unit = head_width if is_kv else width // heads
                spans[name] = [(share[is_kv][0] * unit, share[is_kv][1] * unit) for share in shares]
        own, own_kv = ([stop - start for start, stop in column] for column in zip(*shares, strict=True))
        sizes = dict.fromkeys(_HEAD_COUNTS, own) | dict.fromkeys(_KV_HEAD_COUNTS, own_kv)
        sizes["num_key_value_groups"] = [q // kv for q, kv in zip(own, own_kv, strict=True)]
        sizes["split_size"] = sizes["all_head_size"] = [count * head_width for count in own]
        layout.attributes |= {(parent, name): size for name, size in sizes.items() if _size(module, (name,))}
        # BERT keeps the projection that joins the heads in a neighbouring module.
        for name, style in layout.styles.items():
            if not outer and style == "rowwise" and _parent(_parent(name)) == _parent(parent):
                joins[name] = spans[next(iter(inner))]
    spans |= {name: joins[name] for name in outer if name in joins}
    return {
        name: [
            tuple((start + at, stop + at) for at in range(0, widths[name], widths[name] // parts[name]))
            for start, stop in by_rank
        ]
        for name, by_rank in spans.items()
    }


def _blocks(styles: Mapping[str, str], parameters: set[str]) -> list[str]:
    closers = [name for name, style in styles.items() if style in REDUCED and name not in parameters]
    openers = [name for name, style in styles.items() if style in _PARTS]

    def holder(name: str, partners: list[str]) -> str:
        while name and not any(f"{other}.".startswith(f"{name}.") for other in partners):
            name = _parent(name)
        return name

    blocks = [holder(name, closers) for name in openers]
    blocks += [holder(name, openers) for name in closers if styles[name] not in ("embedding_rowwise", *SPLIT_INPUT)]
    # The sum over ranks is a hook around such a module, so the module's own `forward` does not give a whole tensor.
    return list(dict.fromkeys(_parent(block) if block in closers else block for block in blocks))
