"""What the contract suite leaves out for the Triton kernels: graphs, overlapping launches, and real sizes."""

import random
from dataclasses import dataclass

import pytest
import torch

from orchestrator_workers.kernels import cuda, reference
from orchestrator_workers.kernels.reference import PAGE, TILE

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
"""Tests without the `gpu` mark also run in Triton's interpreter, which can do float16 but not bfloat16."""

EPS = 1e-6
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def on_device():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield


def widened(args):
    return [a.to(torch.float32, copy=True) if torch.is_tensor(a) and a.is_floating_point() else a for a in args]


def assert_matches(got, want):
    assert got.shape == want.shape
    assert ((got.float() - want).abs() <= TOLERANCE[got.dtype] * want.abs().amax(-1, keepdim=True)).all()


def captured(step):
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


def linear_args(dtype, rows, inputs, outputs, features):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    gate = next((name for name in reference.GATES if name in features), None)
    return [
        torch.randn(rows, inputs).to(dtype),
        weight.t().contiguous().t() if "transposed" in features else weight,
        None,
        torch.randn(outputs).to(dtype) if "bias" in features else None,
        (torch.rand(inputs) + 1).to(dtype) if "norm" in features else None,
        EPS,
        gate,
        torch.randn(rows, outputs // (2 if gate else 1)).to(dtype) if "residual" in features else None,
    ]


@pytest.mark.parametrize(
    "case",
    [
        (3, 1100, 42, "norm silu bias residual"),
        (13, 300, 500, "norm gelu_tanh"),
        (11, 2100, 37, "bias residual"),
        (5, 4200, 20, "norm"),
        (19, 70, 37, "norm"),
        (1, 600, 20, "transposed residual"),
    ],
    ids=str,
)
def test_half_precision_projections_of_a_few_rows(case):
    args = linear_args(torch.float16, *case)
    assert_matches(cuda.linear(*args), reference.linear(*widened(args)))


@pytest.mark.parametrize("rows", [1, 4])
def test_a_fused_norm_survives_activations_near_the_float16_limit(rows):
    args = linear_args(torch.float16, rows, 64, 32, "norm")
    args[0][:, :8] = 60_000
    assert_matches(cuda.linear(*args), reference.linear(*widened(args)))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 11, 16, 32, 64, 128])
@pytest.mark.parametrize(
    "case",
    [
        (1024, 4096, "norm"),
        (3072, 1024, "residual"),
        (896, 9728, "norm silu"),
        (900, 1150, "norm bias"),
        (4096, 24576, "norm silu"),
        (18944, 3584, "residual"),
        (1600, 6400, "transposed bias"),
    ],
    ids=str,
)
def test_projections_of_real_widths(rows, case):
    args = linear_args(torch.bfloat16, rows, *case)
    assert_matches(cuda.linear(*args), reference.linear(*widened(args)))


def attention_args(dtype, runs, heads, kv_heads, width, columns, window=0):
    """A run is (tokens already cached, new tokens), and `None` is a row of padding."""
    page_table = torch.randperm(len(runs) * columns).int().view(-1, columns)
    positions, sequences, tiles = [], [], []
    for sequence, run in enumerate(runs):
        cached, new = run or (0, 1)
        tiles += [(len(positions) + first, min(TILE, new - first) if run else 0) for first in range(0, new, TILE)]
        positions += range(cached, cached + new)
        sequences += [sequence if run else -1] * new
    angles = torch.rand(len(positions), width) * 6
    return [
        *torch.randn(len(positions), heads + 2 * kv_heads, width).to(dtype).split([heads, kv_heads, kv_heads], 1),
        torch.randn(2, page_table.numel(), kv_heads, PAGE, width, dtype=dtype),
        torch.tensor(positions),
        torch.tensor(sequences),
        page_table,
        torch.tensor(tiles) if len(positions) > len(runs) else None,
        2 / width**0.5,
        window,
        0.0,
        angles.cos().to(dtype),
        angles.sin().to(dtype),
        *(torch.rand(2, width) + 0.5).to(dtype),
        EPS,
    ]


@pytest.mark.parametrize(("heads", "window"), [(1, 0), (3, 0), (2, 600)])
def test_split_contexts_merge_call_after_call(heads, window):
    args = attention_args(torch.float32, [(2400, 1), None, (20, 1)], heads, 1, 16, 80, window)
    want = reference.attention(*widened(args))
    first, second = cuda.attention(*args), cuda.attention(*args)
    assert_matches(first, want)
    assert torch.equal(first, second)


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_long_short_and_padded_rows_gets_its_own_context(seed):
    chance = random.Random(seed)
    lengths = [None, 0, 31, 255, 256, 257, 513, 1300, 2500]
    runs = [None if (n := chance.choice(lengths)) is None else (n, 1) for _ in range(chance.choice([1, 3, 6, 10, 20]))]
    heads, width, window = chance.choice([1, 3, 10]), chance.choice([32, 64, 80]), chance.choice([0, 0, 700])
    args = attention_args(torch.float16, [*runs, (2400, 1)][::-1] if seed % 2 else runs, heads, 1, width, 80, window)
    wide = widened(args)
    assert_matches(cuda.attention(*args), reference.attention(*wide))
    assert_matches(args[3], wide[3])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "runs", [[(40_000, 1)], [(4096, 1), (1, 1), None, (9000, 1)], [(3000, 700), (5000, 1), None, (0, 333)]], ids=str
)
def test_long_contexts(runs):
    args = attention_args(torch.bfloat16, runs, 32, 8, 128, 1280)
    want = reference.attention(*widened(args))
    assert_matches(cuda.attention(*args), want)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
@pytest.mark.parametrize("rows", [1, 9, 100, 160, 600])
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(2, 2, 80), (4, 2, 256), (7, 1, 64)])
def test_decode_alone_and_in_a_batch_that_fills_the_chip(dtype, rows, heads, kv_heads, width):
    args = attention_args(dtype, [(2500, 1)] + [(n, 1) for n in range(rows - 1)], heads, kv_heads, width, 80)
    want = reference.attention(*widened(args))
    assert_matches(cuda.attention(*args), want)


@pytest.mark.gpu
@pytest.mark.parametrize("new", [1, 40])
def test_pages_beyond_two_billion_elements(new):
    args = attention_args(torch.bfloat16, [(100, new)], 16, 8, 128, 8)
    small, wide = args[3], widened(args)
    skipped = 2**31 // small[0, 0].numel()
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB")
    args[3] = small.new_empty(2, skipped + 8, *small.shape[2:])
    args[3][:, skipped:] = small
    args[6] = args[6] + skipped
    assert_matches(cuda.attention(*args), reference.attention(*wide))
    assert_matches(args[3][:, skipped:], wide[3])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "steps",
    [
        [[(5, 1), (7, 1), None], [None, (3000, 1), (255, 1)], [(1025, 1), (0, 1), (4000, 1)], [None, None, None]],
        [[(0, 70), (9, 1), None], [(2000, 1), (31, 6), (500, 65)]],
    ],
    ids=["decode", "prefill"],
)
def test_a_replay_follows_new_metadata_and_heads_written_just_before_the_kernel(steps):
    live, staged = (attention_args(torch.bfloat16, steps[0], 16, 8, 128, 128) for _ in range(2))
    tensors = [i for i, a in enumerate(live) if torch.is_tensor(a)]

    def step():
        # Arithmetic, because a plain copy is no kernel and would not overlap. The heads go last.
        for i in sorted(tensors, reverse=True):
            torch.mul(staged[i], 1, out=live[i])
        return cuda.attention(*live)

    graph, result = captured(step)
    for runs in steps:
        args = attention_args(torch.bfloat16, runs, 16, 8, 128, 128)
        for i in tensors:
            staged[i].copy_(args[i])
        for i in (4, 5, 6):
            live[i].fill_(2**30)
        graph.replay()
        assert_matches(result, reference.attention(*widened(args)))


@dataclass
class Layer:
    attention: list
    projections: list

    def __call__(self, x, call):
        merged, mix, expand, contract = self.projections
        heads = call(cuda.linear, x, *merged[1:]).view(len(x), -1, 128).split([16, 8, 8], 1)
        x = call(cuda.linear, call(cuda.attention, *heads, *self.attention[3:]).flatten(1), *mix[1:7], x)
        return call(cuda.linear, call(cuda.linear, x, *expand[1:]), *contract[1:7], x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "runs",
    [[(200, 1)], [(900, 1)], [(10, 128)], *([(n * 40, 1) for n in range(rows)] for rows in (7, 16, 32))],
    ids=len,
)
def test_overlapped_layers_equal_layers_run_one_kernel_at_a_time(runs):
    shapes = [(1024, 4096, "norm"), (2048, 1024, ""), (1024, 6144, "norm silu"), (3072, 1024, "")]
    layers = [
        Layer(
            attention_args(torch.bfloat16, runs, 16, 8, 128, 40), [linear_args(torch.bfloat16, 1, *s) for s in shapes]
        )
        for _ in range(6)
    ]
    start = torch.randn(sum(new for _, new in runs), 1024, dtype=torch.bfloat16)
    gain = torch.ones(1024, dtype=torch.bfloat16)

    def step(call):
        x = start + 1
        for layer in layers:
            x = layer(x, call)
        return call(cuda.rms_norm, x, gain + x[0], EPS)

    def alone(operator, *args):
        torch.cuda.synchronize()
        return operator(*args)

    graph, result = captured(lambda: step(lambda operator, *args: operator(*args)))
    for _ in range(10):
        start.normal_()
        graph.replay()
        assert torch.equal(result, step(alone))


def settings(rows, temperature, top_k, top_p):
    return [*(torch.full((rows,), s) for s in (temperature, top_k, top_p)), torch.arange(rows), torch.arange(rows)]


def test_top_k_is_exact_when_the_best_tokens_share_a_lane():
    logits = torch.zeros(24, 4 * 4096 + 1)
    logits[:, ::4096] = torch.tensor([0.5, 0.1, 0.4, 0.3, 0.2])
    assert set(cuda.sample(logits, *settings(24, 1.0, 3, 1.0)).tolist()) == {0, 2 * 4096, 3 * 4096}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
def test_one_graph_samples_a_real_vocabulary_under_any_settings(dtype):
    rows, row = 2000, (torch.randn(151_936) * 3).to(dtype)
    logits, live = row.repeat(rows, 1), settings(rows, 0.0, 0, 1.0)
    graph, tokens = captured(lambda: cuda.sample(logits, *live))
    graph.replay()
    assert (tokens == row.argmax()).all()
    for case in [(1.0, 0, 1.0), (0.7, 20, 0.8), (1.5, 0, 0.5), (3.0, 20_000, 0.95)]:
        for setting, value in zip(live, case, strict=False):
            setting.fill_(value)
        graph.replay()
        want = reference.candidates(row, *case)
        assert want[tokens].min() > 0
        # Kolmogorov-Smirnov, from the likeliest token down.
        error = (tokens.bincount(minlength=len(row)) / rows - want)[want.argsort(descending=True)]
        assert error.cumsum(0).abs().max() < 2 / rows**0.5
