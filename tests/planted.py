"""Model functions for the evaluate command. Those with a fault have it only inside a rank, and only past the checks
that a `Generator` makes at its start."""

from orchestrator import UsageError, current_rank
from support import tiny


def _rank():
    try:
        return current_rank()
    except UsageError:
        return None


def healthy():
    return tiny("llama")


def wrong_shard():
    """The second rank of a pair gets the first one's slice of one matrix."""
    model = tiny("llama")
    if (rank := _rank()) and rank.tp_rank == 1:
        weight = model.model.layers[1].mlp.down_proj.weight.data
        weight.copy_(weight.roll(weight.shape[1] // 2, 1))
    return model


def stale_position():
    """From position 40 on, the rotary embedding is that of position 40."""

    def freeze(_, args, kwargs):
        positions = kwargs["position_ids"]
        return None if positions is None else (args, kwargs | {"position_ids": positions.clamp(max=40)})

    model = tiny("llama")
    if _rank():
        model.model.register_forward_pre_hook(freeze, with_kwargs=True)
    return model
