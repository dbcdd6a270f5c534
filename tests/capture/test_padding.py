"""Buckets: what may be padded, split or captured as it comes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from modules import WIDTH, Around, agrees, assert_replayed, hits, mlp, modes
from orchestrator import Dim, capture

BATCH, SEQ = Dim("batch", [1, 4]), Dim("seq", [6, 12])


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return lambda *sizes: torch.randn(*sizes, WIDTH, device=device)


def real(rows, length, device):
    """A mask whose rows have several lengths."""
    return torch.arange(length, device=device) < (length - torch.arange(rows, device=device) % length)[:, None]


def masked_mean(self, x, mask):
    return (self.linear(x) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@pytest.mark.parametrize("kind", [torch.bool, torch.long, torch.float32])
def test_masks_pad_with_zero_in_two_dimensions(device, x, kind):
    module, axes = Around(masked_mean).to(device), {0: BATCH, 1: SEQ}
    step = capture(module, {"x": x(4, 12), "mask": real(4, 12, device).to(kind)}, dynamic={"x": axes, "mask": axes})
    for rows, length in ((4, 12), (3, 7), (1, 1), (2, 6), (11, 5)):
        agrees(step, module, x=x(rows, length), mask=real(rows, length, device).to(kind))
    assert_replayed(step)


def test_a_padding_value_of_the_users(device):
    module = Around(lambda self, ids: (ids != -1).sum(1)).to(device)
    ids = torch.randint(5, (2, 12), device=device)
    wrong, right = (capture(module, (ids,), dynamic={0: {1: Dim("seq", [12], pad)}}) for pad in (None, -1))
    for step in (wrong, right):
        agrees(step, module, ids[:, :5])
    assert (hits(wrong), hits(right)) == (0, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.linear(x)[:, ::3],
        lambda self, x: self.linear(x).transpose(0, 1),
        lambda self, x: self.linear(x).repeat_interleave(2, 1),
        lambda self, x: x @ self.linear(x).mT,
        lambda self, x: F.pad(x, (0, 0, 1, 0)).cumsum(1),
        lambda self, x: (self.linear(x).argmax(-1), self.linear.bias * 2),
    ],
    ids=["strided", "transposed", "doubled", "square", "longer", "fixed"],
)
def test_results_are_cut_to_the_size_that_eager_gives(device, x, function):
    module = Around(function).to(device)
    step = capture(module, (x(4, 12),), dynamic={0: {0: Dim("batch", [4]), 1: Dim("seq", [12])}})
    for length in range(1, 13):
        agrees(step, module, x(1 + length % 4, length))
    assert_replayed(step)


def test_strided_convolutions_over_a_dynamic_length(device):
    module = nn.Sequential(nn.Conv1d(2, 4, 5, stride=2), nn.GELU(), nn.Conv1d(4, 4, 3, stride=3)).to(device)
    step = capture(module, (torch.randn(2, 2, 40, device=device),), dynamic={0: {2: Dim("time", [20, 40])}})
    for length in range(9, 41):
        agrees(step, module, torch.randn(2, 2, length, device=device))
    assert_replayed(step)
    with pytest.raises(RuntimeError, match="Kernel size"):
        step(torch.randn(2, 2, 8, device=device))


MIXERS = {
    "mean": lambda self, x: x - x.mean(1, keepdim=True),
    "sum": lambda self, x: x.sum(1),
    "max": lambda self, x: x.abs().neg().amax(1),
    "min": lambda self, x: x.amin(1),
    "attention": lambda self, x: F.scaled_dot_product_attention(x, self.linear(x), x),
    "last": lambda self, x: x[:, -1],
    "flip": lambda self, x: x.flip(1),
    "length": lambda self, x: x / x.shape[1],
    "length as a number": lambda self, x: (x, x.shape[1]),
    "one odd length": lambda self, x: -x if x.shape[1] == 5 else x * 1,
    "faint": lambda self, x: x + 1e-6 * x.tanh().sum(1, keepdim=True),
    "edge of a convolution": lambda self, x: F.avg_pool1d(x.mT, 3, 1, 1),
}


@pytest.mark.parametrize("name", MIXERS)
def test_what_mixes_positions_gets_graphs_for_exact_shapes(device, x, name):
    module = Around(MIXERS[name]).to(device)
    step = capture(module, (x(4, 12),), dynamic={0: {0: Dim("batch", [4]), 1: Dim("seq", [12])}})
    assert [(bucket.mode, bucket.pads) for bucket in step.buckets] == [("full", ("batch",))]
    for _ in range(4):
        agrees(step, module, x(4, 5))
    assert [(bucket.shape["seq"], bucket.hits) for bucket in step.buckets] == [(12, 0), (5, 2)]
    assert dict(step.misses) == {"padding it would change the result": 2}


INTEGER_MIXERS = {
    "least": lambda self, ids: ids - ids.min(),
    "greatest": lambda self, ids: ids / ids.amax(0),
    "mean": lambda self, ids: ids - ids.float().mean(0),
    "a rare id": lambda self, ids: ids * (ids == 77).any(),
    "a count": lambda self, ids: ids + (ids == 77).sum(),
    "a count by column": lambda self, ids: ids + (ids == 77).sum(0),
    "the first row": lambda self, ids: ids - ids[0],
    "a running greatest": lambda self, ids: ids.cummax(0).values,
    "attention": lambda self, ids: (ids.float() @ ids.float().T / 100).softmax(1) @ ids.float(),
}


@pytest.mark.parametrize("name", INTEGER_MIXERS)
def test_integer_rows_that_mix_in_a_way_the_example_hides(device, name):
    module = Around(INTEGER_MIXERS[name]).to(device)
    step = capture(module, (torch.tensor([[0, 3, 5]], device=device),), batch=[1, 4])
    ids = torch.arange(51, 78, device=device).view(9, 3)
    for rows in (ids, -ids, ids[:3], -ids[:3]):
        agrees(step, module, rows)


def test_integer_positions_that_mix_in_a_way_the_example_hides(device):
    module = Around(lambda self, ids: (ids > 0).all(1)).to(device)
    step = capture(module, (torch.arange(6, device=device)[None],), dynamic={0: {1: Dim("seq", [8])}})
    agrees(step, module, torch.ones(1, 5, dtype=torch.long, device=device))


BRANCHES = {
    "shape": lambda self, x: -x if x.shape[0] == 77 else x * 1,
    "size": lambda self, x: -x if x.size(0) * 2 - 4 in (150, 152) else x * 1,
    "len": lambda self, x: -x if 70 < len(x) < 80 else x * 1,
    "remainder": lambda self, x: x * 1 if x.size()[0] % 77 else -x,
    "beyond the buckets": lambda self, x: -x if x.shape[0] > 500 else x * 1,
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_a_size_among_too_many_to_try(device, x, name):
    module = Around(BRANCHES[name]).to(device)
    step = capture(module, (x(4),), batch=[200])
    for rows in (77, 539):
        agrees(step, module, x(rows))
    assert "len" not in globals()


def test_harmless_comparisons_of_sizes_leave_padding_and_splitting_on(device, x):
    def checked(self, x):
        assert x.shape[1] == WIDTH and len(x) > 0
        return self.linear(x)

    module = Around(checked).to(device)
    step = capture(module, (x(4),), batch=[WIDTH])
    for rows in (3, 3 * WIDTH):
        agrees(step, module, x(rows))
    assert_replayed(step)


def test_an_example_of_zeros_proves_nothing(device, x):
    module = Around(lambda self, x: x * x.abs().mean(0)).to(device)
    step = capture(module, (x(4) * 0,), batch=[4])
    agrees(step, module, x(3))
    assert not hits(step)


def test_state_that_starts_as_zeros_proves_nothing(device, x):
    module = Around(lambda self, x: x + self.rows[: len(x)].mul_(0.5), rows=torch.zeros(4, WIDTH)).to(device)
    step = capture(module, (x(4),), batch=[4])
    module.rows.fill_(1)
    step(x(3))
    assert module.rows[:, 0].tolist() == [0.5, 0.5, 0.5, 1]


def test_what_an_earlier_call_left_never_reaches_a_later_one(device, x):
    module, axes = Around(masked_mean).to(device), {1: Dim("seq", [12])}
    step = capture(module, (x(2, 12), real(2, 12, device)), dynamic={0: axes, 1: axes})
    step(x(2, 12) * torch.nan, torch.ones(2, 12, dtype=torch.bool, device=device))
    agrees(step, module, x(2, 4), real(2, 4, device))
    assert_replayed(step)


def test_indices_that_a_shorter_call_would_leave_dangling(device, x):
    """On a GPU, trying such a call out would be fatal."""
    module = Around(lambda self, x, ends: x.gather(1, (ends - 1)[:, None, None].expand(-1, 1, WIDTH))).to(device)
    ends = torch.tensor([12, 3, 9, 7], device=device)
    step = capture(module, (x(4, 12), ends), batch=[4], dynamic={0: {1: Dim("seq", [12, 16])}})
    assert modes(step) == {"full"}
    agrees(step, module, x(3, 10), ends[1:])
    agrees(step, module, x(4, 12), ends)


def test_a_call_beyond_the_largest_bucket_is_split_if_rows_are_independent(device, x):
    module = mlp().to(device)
    step = capture(module, (x(4),), batch=[2, 8])
    agrees(step, module, x(18))
    assert [bucket.hits for bucket in step.buckets] == [1, 2] and not step.misses


@pytest.mark.parametrize(
    "function",
    [lambda self, x: x.softmax(0), lambda self, x: x.cumsum(0), lambda self, x: x + torch.ones_like(x).cumsum(0)],
    ids=["mixed", "causal", "numbered"],
)
def test_otherwise_it_runs_eagerly(device, x, function):
    module = Around(function).to(device)
    step = capture(module, (x(4),), batch=[1, 4])
    agrees(step, module, x(9))
    assert dict(step.misses) == {"it is beyond the largest bucket": 1}


def test_shapes_that_recur_are_captured_within_the_budget(device, x):
    module = mlp().to(device)
    free, tight = capture(module, (x(4),)), capture(module, (x(4),), memory_budget_bytes=1)
    for rows in (7, 7, 5, 7, 7, 9, 9, 9):
        agrees(free, module, x(rows))
        agrees(tight, module, x(rows))
    assert [bucket.hits for bucket in free.buckets] == [0, 2, 1]
    assert [bucket.hits for bucket in tight.buckets] == [0, 2]
