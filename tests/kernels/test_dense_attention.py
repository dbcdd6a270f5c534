import pytest
import torch
import torch.nn.functional as F

from orchestrator_workers.capture.recorder import Recorder
from orchestrator_workers.fusion.dense import DenseAttention
from orchestrator_workers.kernels import ops


def attend(*args, **options):
    """The result, and whether our kernel gave it."""
    recorder = Recorder(torch.device("cpu"), lambda hazard: None)
    with recorder, DenseAttention():
        result = F.scaled_dot_product_attention(*args, **options)
    return result, any(op.function is ops.dense_attention for op in recorder.tape.ops)


@pytest.mark.parametrize(("queries", "keys", "width"), [(1, 1, 1), (9, 33, 20), (64, 64, 32), (17, 130, 80)])
@pytest.mark.parametrize("masking", ["none", "boolean", "lowest", "bias"])
def test_it_gives_what_torch_gives(queries, keys, width, masking):
    torch.manual_seed(0)
    q = 3 * torch.randn(2, queries, 3, width).transpose(1, 2)
    k, v = torch.randn(2, 3, keys, 2 * width).chunk(2, -1)
    q[1, 0, -1, 0] = torch.nan if masking == "none" and keys > 16 else 0
    visible = torch.rand(2, 1, queries, keys) > 0.3
    visible[0, 0, 0] = False
    lowest = torch.where(visible, 0, torch.finfo(torch.float32).min)
    mask = {"none": None, "boolean": visible, "lowest": lowest, "bias": torch.randn(1, 3, 1, keys)}[masking]
    (result, ours), expected = attend(q, k, v, mask), F.scaled_dot_product_attention(q, k, v, mask)
    assert ours and (result.stride() == expected.stride() or queries == 1)
    torch.testing.assert_close(result, expected, atol=2e-5, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"enable_gqa": True}, {"attn_mask": torch.ones(4, 4).bool()}, {"dropout_p": 1.0}]
)
def test_other_calls_are_left_to_torch(options):
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    result, ours = attend(q, k, v, **options)
    assert not ours and torch.equal(result, F.scaled_dot_product_attention(q, k, v, **options))
