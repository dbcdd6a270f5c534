"""The kernels of an encoder layer against `reference`, on a GPU or in Triton's interpreter."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from orchestrator_workers.kernels import cuda, reference

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


def layer_args(dtype, sequences, tokens, heads, width, wide, masking):
    """The last sequence is fully masked, if there are several."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        shapes = [*[(width, width)] * 4, (wide, width), (width, wide)]
        weights = [torch.randn(shape) / shape[1] ** 0.5 for shape in shapes] + list(torch.rand(2, width) + 0.5)
        biases = [(torch.randn(len(weight)) / 4).to(dtype) for weight in weights]
        x, seen = torch.randn(sequences, tokens, width).to(dtype), torch.rand(sequences, 1, tokens, tokens) < 0.7
    seen[max(1, sequences - 1) :] = False
    added = torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
    mask = {"boolean": seen, "keys": seen[:, :, :1], "additive": added, "none": None}[masking]
    score = None if masking == "additive" else reference.masked_score_of(x, mask, heads)
    return x, mask, [weight.to(dtype) for weight in weights], biases, heads, [1e-12, 0.1], score


def assert_matches(got, args):
    want = reference.encoder_layer(*args)
    torch.testing.assert_close(got, want, rtol=0, atol=4 * torch.finfo(want.dtype).eps * float(want.abs().max()))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("masking", ["boolean", "keys", "additive", "none"])
def test_odd_sizes_under_each_kind_of_mask(masking):
    args = layer_args(torch.float16, 2, 19, 2, 40, 70, masking)
    assert_matches(cuda.encoder_layer(*args), args)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_fully_masked_rows_follow_the_attention_that_torch_chooses(backend):
    with sdpa_kernel(backend):
        args = layer_args(torch.float16, 2, 16, 12, 384, 1536, "boolean")
        assert_matches(cuda.encoder_layer(*args), args)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        (torch.float16, 1, 1, 12, 384, 1536, "none"),
        (torch.float16, 1, 32, 12, 384, 1536, "boolean"),
        (torch.bfloat16, 3, 41, 12, 384, 1536, "additive"),
        (torch.float16, 1, 128, 12, 768, 3072, "keys"),
        (torch.float16, 5, 100, 12, 384, 1536, "boolean"),
        (torch.bfloat16, 1, 128, 8, 1024, 4096, "additive"),
        (torch.bfloat16, 2, 20, 8, 1024, 4096, "boolean"),
    ],
    ids=str,
)
def test_real_sizes_overlapping_in_a_graph(case):
    x, *rest = layer_args(*case)
    cuda.encoder_layer(x, *rest)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first = cuda.encoder_layer(x, *rest)
        second = cuda.encoder_layer(first, *rest)
    for _ in range(5):
        x.normal_()
        rest[1][0].neg_()
        graph.replay()
        assert_matches(first, (x, *rest))
        assert_matches(second, (first, *rest))
