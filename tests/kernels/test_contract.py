"""Every implementation of the fused operators against `reference`."""

import importlib
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from orchestrator_workers.kernels import reference
from orchestrator_workers.kernels.reference import PAGE, TILE

EPS = 1e-5
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Largest error, as a share of the largest value in its row: a few roundings of the type, and no room for TF32."""


@dataclass(frozen=True)
class Implementation:
    module: str
    device: str
    interpreted: bool = False

    @property
    def kernels(self):
        return importlib.import_module(f"orchestrator_workers.kernels.{self.module}")

    def skip_if_interpreted(self, large):
        if large and self.interpreted:
            pytest.skip("too slow for Triton's interpreter")

    def place(self, value):
        """A copy on the device with the same strides, which `Tensor.to` does not keep for a view with gaps."""
        if not isinstance(value, torch.Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=self.device).copy_(value)


@pytest.fixture(
    params=[
        pytest.param(Implementation("cpu", "cpu"), id="cpu"),
        pytest.param(Implementation("cuda", "cuda"), id="cuda", marks=pytest.mark.gpu),
        pytest.param(
            Implementation("cuda", "cpu", interpreted=True),
            id="interpreter",
            marks=pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the GPU runs these kernels"),
        ),
    ]
)
def impl(request):
    return request.param


@pytest.fixture(params=list(TOLERANCE), ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request, impl):
    if impl.interpreted and request.param != torch.float32:
        pytest.skip("Triton's interpreter is slow, and unreliable for bfloat16")
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def widened(args):
    return [a.to(torch.float32, copy=True) if torch.is_tensor(a) and a.is_floating_point() else a for a in args]


def assert_matches(got, want, dtype):
    assert (got.shape, got.dtype) == (want.shape, dtype)
    got = got.cpu().float()
    assert torch.equal(got.isnan(), want.isnan())
    got, want = got.nan_to_num(), want.nan_to_num()
    excess = (got - want).abs() - TOLERANCE[dtype] * want.abs().amax(-1, keepdim=True)
    assert excess.max() <= 0


def assert_unchanged(placed, originals):
    for after, before in zip(placed, originals, strict=True):
        if torch.is_tensor(before):
            torch.testing.assert_close(after.cpu(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 576), (5, 37), (2, 3, 8), (130,), (3, 5000)], ids=str)
def test_rms_norm(impl, dtype, shape):
    args = [(torch.randn(shape) * 300).to(dtype), torch.randn(shape[-1]).to(dtype), EPS]
    assert_matches(impl.kernels.rms_norm(*map(impl.place, args)), reference.rms_norm(*widened(args)), dtype)


def test_rms_norm_adds_eps_under_the_root(impl):
    args = [torch.randn(2, 24) * 0.1, torch.randn(24), 0.5]
    assert_matches(impl.kernels.rms_norm(*map(impl.place, args)), reference.rms_norm(*args), torch.float32)


def linear_args(dtype, rows, inputs, outputs, features):
    gate = next((name for name in reference.GATES if name in features), None)
    weight = (torch.randn(outputs * (2 if gate else 1), inputs) / inputs**0.5).to(dtype)
    return [
        (torch.randn(rows, inputs) * 2).to(dtype),
        weight.t().contiguous().t() if "transposed" in features else weight,
        None,
        torch.randn(len(weight)).to(dtype) if "bias" in features else None,
        torch.randn(inputs).to(dtype) if "norm" in features else None,
        EPS,
        gate,
        torch.randn(rows, outputs).to(dtype) if "residual" in features else None,
    ]


def run_linear(impl, args):
    placed = [impl.place(a) for a in args]
    result = impl.kernels.linear(*placed[:2], impl.kernels.pack(placed[1], args[6] is not None), *placed[3:])
    assert_unchanged(placed, args)
    assert result.is_contiguous()
    return result


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "features"),
    [
        (1, 64, 48, ""),
        (1, 37, 29, "norm silu bias residual"),
        (1, 40, 70, "transposed bias"),
        (2, 96, 33, "norm bias"),
        (3, 1, 17, "residual"),
        (4, 50, 40, "transposed norm gelu_tanh"),
        (8, 72, 65, "norm silu"),
        (13, 33, 31, "bias residual"),
        (35, 45, 20, "norm gelu_tanh bias residual"),
        (70, 32, 24, "transposed bias residual"),
        (1, 576, 960, "norm"),
        (1, 4100, 300, "residual"),
        (2, 48, 50257, "norm"),
        (8, 576, 1536, "norm silu"),
        (16, 1536, 576, "residual"),
        (32, 768, 770, "transposed bias"),
        (256, 200, 328, "norm silu"),
        (300, 130, 200, "norm bias residual"),
    ],
)
def test_linear(impl, dtype, rows, inputs, outputs, features):
    impl.skip_if_interpreted(inputs * outputs > 10_000)
    args = linear_args(dtype, rows, inputs, outputs, features)
    assert_matches(run_linear(impl, args), reference.linear(*widened(args)), dtype)


@pytest.mark.parametrize("rows", [4, 32])
def test_linear_keeps_rows_apart(impl, dtype, rows):
    args = linear_args(dtype, rows, 45, 24, "norm silu residual")
    clean = run_linear(impl, args)
    args[0][0], args[0][2] = torch.nan, torch.inf
    assert torch.equal(run_linear(impl, args)[1::2], clean[1::2])


def attention_args(dtype, runs, heads, kv_heads, width, features="", window=0, softcap=0.0):
    """A run is (tokens already cached, new tokens); `None` cached tokens make it padding."""
    columns = max((cached or 0) + new for cached, new in runs) // PAGE + 2
    page_table = torch.randperm(len(runs) * columns).int().view(len(runs), columns)
    cache = torch.full((2, page_table.numel(), kv_heads, PAGE, width), torch.nan, dtype=dtype)
    positions, sequences, tiles = [], [], []
    for sequence, (cached, new) in zip(torch.randperm(len(runs)).tolist(), runs, strict=True):
        if cached is None:
            positions += [0] * new
            sequences += [-1] * new
            continue
        past = torch.arange(cached)
        pages = page_table[sequence, past // PAGE].long()
        cache[:, pages, :, past % PAGE] = torch.randn(cached, 2, kv_heads, width).to(dtype)
        tiles += [(len(positions) + first, min(TILE, new - first)) for first in range(0, new, TILE)]
        positions += range(cached, cached + new)
        sequences += [sequence] * new
    merged = torch.randn(len(positions), heads + 2 * kv_heads, width).to(dtype)
    q, k, v = merged.split([heads, kv_heads, kv_heads], 1)
    if "head_major" in features:
        q, k, v = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (q, k, v))
    angles = torch.rand(len(positions), width) * 6
    prefill = any(cached is not None and new > 1 for cached, new in runs)
    return [
        q,
        k,
        v,
        cache,
        torch.tensor(positions),
        torch.tensor(sequences),
        page_table,
        torch.tensor([*tiles, (0, 0)]) if prefill else None,
        1.5 / width**0.5,
        window,
        softcap,
        *((angles.cos().to(dtype), angles.sin().to(dtype)) if "rope" in features else (None, None)),
        *((torch.rand(2, width) + 0.5).to(dtype) if "norm" in features else (None, None)),
        EPS,
    ]


SMALL_ATTENTION = {
    "first token": ([(0, 1)], 2, 2, 16),
    "decode at page edges": ([(31, 1), (None, 1), (32, 1), (70, 1)], 3, 1, 16, "rope"),
    "decode with norms": ([(40, 1), (3, 1)], 4, 2, 24, "rope norm head_major"),
    "decode in a window": ([(100, 1), (4, 1)], 2, 1, 8, "rope", 35, 2.0),
    "window of one": ([(33, 1)], 1, 1, 8, "", 1),
    "only padding": ([(None, 2)], 2, 1, 16, "rope"),
    "odd width": ([(9, 1), (0, 3)], 2, 1, 13, "norm"),
    "prefill": ([(0, 70), (None, 3)], 2, 1, 16, "rope"),
    "chunk among single tokens": ([(50, 1), (27, 20), (0, 1), (None, 2)], 4, 2, 8, "rope norm head_major"),
    "prefill in a window": ([(60, 40), (0, 5)], 3, 1, 16, "rope", 17, 2.0),
}
LARGE_ATTENTION = {
    "decode batch": ([(n * 29, 1) for n in range(14)] + [(None, 2)], 9, 3, 64, "rope"),
    "long decode": ([(2100, 1)], 16, 2, 128, "rope norm"),
    "long decode in a window": ([(1500, 1), (200, 1)], 4, 1, 256, "rope norm", 512, 30.0),
    "one KV head": ([(90, 1), (64, 1)], 71, 1, 64, "rope"),
    "no groups": ([(130, 1), (10, 66)], 5, 5, 80),
    "long chunks": ([(300, 150), (77, 1), (0, 97), (None, 8)], 14, 2, 64, "rope"),
    "long chunk in a window": ([(200, 130)], 4, 2, 256, "rope norm", 100, 30.0),
    "wide groups": ([(45, 64), (5, 2)], 32, 2, 96, "rope"),
}


@pytest.mark.parametrize("case", [*SMALL_ATTENTION, *LARGE_ATTENTION])
def test_attention(impl, dtype, case):
    impl.skip_if_interpreted(case in LARGE_ATTENTION)
    args = attention_args(dtype, *(SMALL_ATTENTION | LARGE_ATTENTION)[case])
    placed, wide = [impl.place(a) for a in args], widened(args)
    result = impl.kernels.attention(*placed)
    assert result.is_contiguous()
    assert_matches(result, reference.attention(*wide), dtype)
    assert_matches(placed[3], wide[3], dtype)
    assert_unchanged(placed[:3] + placed[4:], args[:3] + args[4:])


@pytest.mark.parametrize("new", [1, 9])
def test_attention_keeps_sequences_apart(impl, dtype, new):
    args = attention_args(dtype, [(20, new), (40, new), (None, 1)], 2, 1, 16, "rope")
    clean = impl.kernels.attention(*map(impl.place, args))
    for x in args[:3]:
        x[:new] = x[-1] = torch.nan
    assert torch.equal(impl.kernels.attention(*map(impl.place, args))[new:], clean[new:])


@pytest.mark.parametrize("window", [0, 20])
def test_reference_attention_is_torch_attention(window):
    runs = [(45, 30), (None, 2), (7, 1)]
    args = attention_args(torch.float32, runs, 6, 2, 16, window=window)
    q, k, v, cache, positions, sequences, page_table, _, scale = args[:9]
    before = cache.clone()
    result = reference.attention(*args)
    for (cached, _), rows in zip(runs, torch.arange(len(q)).split([new for _, new in runs]), strict=True):
        if cached is None:
            assert not result[rows].any()
            continue
        past = before[:, page_table[sequences[rows[0]]].long()].transpose(1, 2).flatten(2, 3)[:, :, :cached]
        keys, values = torch.cat((past, torch.stack((k, v))[:, rows].transpose(1, 2)), 2)
        behind = positions[rows, None] - torch.arange(keys.shape[1])
        mask = (behind >= 0) & (behind < (window or keys.shape[1]))
        want = F.scaled_dot_product_attention(q[rows].transpose(0, 1), keys, values, mask, scale=scale, enable_gqa=True)
        torch.testing.assert_close(result[rows], want.transpose(0, 1))


def draw(impl, logits, temperature=1.0, top_k=0, top_p=1.0, seeds=0, positions=0):
    kinds = (torch.float32, torch.int64, torch.float32, torch.int64, torch.int64)
    settings = zip((temperature, top_k, top_p, seeds, positions), kinds, strict=True)
    args = [logits.contiguous(), *(torch.as_tensor(s, dtype=kind).expand(len(logits)).clone() for s, kind in settings)]
    placed = [impl.place(a) for a in args]
    tokens = impl.kernels.sample(*placed).cpu()
    assert (tokens.shape, tokens.dtype) == ((len(logits),), torch.int64)
    assert_unchanged(placed, args)
    return tokens


@pytest.mark.parametrize("vocabulary", [5, 1000, 50257])
def test_greedy_takes_the_first_largest(impl, dtype, vocabulary):
    impl.skip_if_interpreted(vocabulary > 1000)
    logits = torch.randn(4, vocabulary).to(dtype)
    logits[1, -1] = 9
    logits[2, [vocabulary // 3, vocabulary // 2, -1]] = 9
    logits[3] -= 20
    assert torch.equal(draw(impl, logits, temperature=0.0, top_k=3, top_p=0.5), logits.argmax(-1))


@pytest.mark.parametrize("varied", ["seeds", "positions"])
@pytest.mark.parametrize(
    ("vocabulary", "temperature", "top_k", "top_p"),
    [(11, 0.7, 0, 1.0), (40, 2.0, 5, 1.0), (40, 1.5, 12, 0.7), (300, 1.0, 0, 0.6), (5003, 0.8, 9000, 0.9)],
)
def test_draws_follow_the_distribution(impl, dtype, vocabulary, temperature, top_k, top_p, varied):
    impl.skip_if_interpreted(vocabulary > 40 or varied == "positions")
    count = 24 if impl.interpreted else 2000
    logits = (torch.randn(vocabulary) * 2).to(dtype)
    want = reference.candidates(logits, temperature, top_k, top_p)
    tokens = draw(impl, logits.expand(count, -1), temperature, top_k, top_p, **{varied: torch.arange(count)})
    assert want[tokens].min() > 0
    # Kolmogorov-Smirnov, from the likeliest token down: a correct sampler exceeds this bound once in 1,500 seeds.
    error = (tokens.bincount(minlength=vocabulary) / count - want)[want.argsort(descending=True)]
    assert error.cumsum(0).abs().max() < 2 / count**0.5


@pytest.mark.parametrize(("top_k", "top_p"), [(2, 1.0), (0, 0.35)])
def test_ties_with_the_last_candidate_are_kept(impl, top_k, top_p):
    logits = torch.tensor([-0.1, -0.3, 0.0, -torch.inf, -0.1, -0.4]) + 0.05
    tokens = draw(impl, logits.expand(20, -1), top_k=top_k, top_p=top_p, seeds=range(20))
    assert set(tokens.tolist()) == {0, 2, 4}


def test_the_tightest_filters_keep_the_likeliest_token(impl, dtype):
    logits = torch.randn(3, 200).to(dtype)
    logits[:, 77] = 5
    tokens = draw(impl, logits, temperature=[1.0, 1.0, 1e-6], top_k=[1, 0, 0], top_p=[1.0, 1e-6, 1.0])
    assert tokens.tolist() == [77] * 3


def test_a_draw_depends_on_its_own_row_alone(impl):
    logits = torch.randn(6, 300)
    settings = [
        torch.tensor([1.0, 0.0, 0.8, 1.2, 1.0, 2.0]),
        torch.tensor([0, 0, 50, 0, 100, 0]),
        torch.tensor([1.0, 1.0, 1.0, 0.9, 0.8, 1.0]),
        torch.tensor([0, 1, -5, 2**62 + 3, 7, 7]),
        torch.tensor([3, 0, 100_000, 9, 9, 10]),
    ]
    together = draw(impl, logits, *settings)
    for rows in ([5, 3, 0, 2], [4]):
        assert torch.equal(draw(impl, logits[rows], *(s[rows] for s in settings)), together[rows])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_broken_row_gives_a_valid_token(impl, value):
    logits = torch.full((4, 70), value)
    tokens = draw(impl, logits, temperature=[0.0, 1.0, 1.0, 1.0], top_k=[0, 0, 5, 0], top_p=[1.0, 1.0, 1.0, 0.9])
    assert ((tokens >= 0) & (tokens < 70)).all()
