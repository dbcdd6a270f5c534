"""The stock layers and habits of real code must get full graphs."""

import copy
import random
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from modules import WIDTH, Around, Decode, Heads, agrees, assert_replayed, assert_same, hits, mlp, modes
from orchestrator import Dim, UsageError, capture
from support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::orchestrator.CaptureWarning", "ignore:.*nested tensors")


def weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))


def traced():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(mlp(), torch.randn(1, WIDTH))


def in_inference_mode(self, x):
    with torch.inference_mode():
        return F.layer_norm(self.linear(x).transpose(1, 2).reshape(len(x), -1).contiguous().double(), [5 * WIDTH])


def with_autocast(self, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return self.linear(x).float()


LAYERS = {
    "lstm": lambda: nn.LSTM(WIDTH, 6, 2, batch_first=True, bidirectional=True),
    "gru": lambda: nn.GRU(WIDTH, 6, batch_first=True),
    "rnn": lambda: nn.RNN(WIDTH, 6, batch_first=True),
    "cell": lambda: Around(lambda self, x: self.cell(x[:, 0]), cell=nn.LSTMCell(WIDTH, 6)),
    "attention": lambda: Around(lambda s, x: s.mha(x, x, x), mha=nn.MultiheadAttention(WIDTH, 2, batch_first=True)),
    "encoder layer": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True),
    "convolutions": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 5)),
        nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.ConvTranspose2d(4, 4, 2),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4),
        nn.AdaptiveAvgPool2d(2),
    ),
    "weight norm": weight_norm,
    "traced": traced,
    "parametrised": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "inference mode": lambda: Around(in_inference_mode),
    "autocast": lambda: Around(with_autocast),
    "literals": lambda: Around(
        lambda self, x: x * torch.tensor([0.1] * WIDTH, device=x.device) + torch.tensor(1e-5).to(x.device, torch.half)
    ),
    "fft": lambda: Around(lambda self, x: torch.fft.irfft(torch.fft.rfft(x) * 2)),
    "sorting": lambda: Around(lambda self, x: (x.topk(2), x.sort(1), x.gather(2, x.argsort(2)))),
    "einsum": lambda: Around(lambda self, x: torch.einsum("bij,bkj->bik", x, x).tril().softmax(-1)),
    "masked fill": lambda: Around(lambda self, x: torch.where(x > 0, x, 0.5).masked_fill(x < -1, 3)),
    "slices assigned": lambda: Around(lambda self, x: [y := x.new_zeros(x.shape), y[:, 1:].copy_(x[:, :-1])]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_ordinary_module_gets_padded_full_graphs(device, name):
    torch.manual_seed(0)
    module = LAYERS[name]().to(device).eval()
    step = capture(module, (torch.randn(3, 5, WIDTH, device=device),), batch=[1, 4])
    for rows in (4, 1, 3, 9):
        agrees(step, module, torch.randn(rows, 5, WIDTH, device=device), tolerance=2e-2 if name == "autocast" else None)
    assert_replayed(step)


def test_a_recurrent_state_passed_in_and_out(device):
    lstm, axis = nn.LSTM(WIDTH, 6).to(device), {1: Dim("batch", [4])}

    def arguments(rows):
        return torch.randn(5, rows, WIDTH, device=device), tuple(torch.randn(2, 1, rows, 6, device=device))

    step = capture(lstm, arguments(4), dynamic={"input": axis, "hx": axis})
    agrees(step, lstm, *arguments(3))
    assert_replayed(step)


def padding(rows, length, device):
    return torch.arange(length, device=device) >= (length - torch.arange(rows, device=device) % length)[:, None]


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("masked_example", [True, False])
def test_a_transformer_encoder_with_a_padding_mask(device, nested, masked_example):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    module = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16), enable_nested_tensor=nested).to(device).eval()

    def arguments(rows, length):
        return {
            "src": torch.randn(rows, length, 16, device=device),
            "src_key_padding_mask": padding(rows, length, device),
        }

    example, batch = arguments(4, 8), Dim("batch", [4])
    example["src_key_padding_mask"] &= masked_example
    dynamic = {"src": {0: batch, 1: Dim("seq", [8])}, "src_key_padding_mask": {0: batch, 1: Dim("seq", [8], pad=True)}}
    step = capture(module, example, dynamic=dynamic)
    for size in ((4, 8), (3, 5)):
        agrees(step, module, **arguments(*size))
    holes = arguments(4, 8)
    holes["src_key_padding_mask"][0, 2] = True
    agrees(step, module, **holes)
    assert_replayed(step)


def test_a_whole_transformer_with_causal_masks(device):
    module = nn.Transformer(16, 2, 1, 1, 16, batch_first=True).to(device).eval()
    causal = nn.Transformer.generate_square_subsequent_mask(5, device)

    def arguments(mask):
        src, tgt = torch.randn(2, 3, 5, 16, device=device)
        return {"src": src, "tgt": tgt, "src_mask": mask, "tgt_mask": mask}

    step = capture(module, arguments(causal))
    agrees(step, module, **arguments(causal))
    agrees(step, module, **arguments(causal.T))
    assert_replayed(step)


def test_a_module_that_lives_in_inference_mode(device):
    with torch.inference_mode():
        module = Decode().to(device)
        twin, step = copy.deepcopy(module), capture(module, (torch.randn(2, WIDTH, device=device),))
        for _ in range(3):
            agrees(step, twin, torch.randn(2, WIDTH, device=device))
    assert_replayed(step)


def test_a_lazy_module_must_have_its_weights(device):
    module, x = nn.LazyLinear(4, device=device), torch.randn(4, WIDTH, device=device)
    with pytest.raises(UsageError, match="Call it once"):
        capture(module, (x,))
    module(x)
    step = capture(module, (x,))
    agrees(step, module, x)
    assert_replayed(step)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_types(device, dtype):
    module = nn.Sequential(mlp(), nn.LayerNorm(WIDTH), mlp()).to(device, dtype)
    step = capture(module, (torch.randn(4, WIDTH, device=device, dtype=dtype),), batch=[4])
    agrees(step, module, torch.randn(3, WIDTH, device=device, dtype=dtype), tolerance=16 * torch.finfo(dtype).eps)
    assert_replayed(step)


@torch.no_grad()
def test_a_growing_cache_of_transformers_runs_eagerly(device):
    from transformers import DynamicCache

    model, ids = tiny("llama").to(device), torch.randint(200, (3, 1, 1), device=device)
    own, theirs = DynamicCache(), DynamicCache()
    step = capture(model, {"input_ids": ids[0], "past_key_values": own})
    assert modes(step) == {"eager"} and own.get_seq_length() == 0
    for token in ids:
        assert_same(step(token, past_key_values=own).logits, model(token, past_key_values=theirs).logits)


@torch.no_grad()
def test_a_static_cache_of_transformers_is_replayed(device):
    from transformers import StaticCache

    model, ids = tiny("llama").to(device), torch.randint(200, (4, 1, 1), device=device)
    own, theirs = (StaticCache(model.config, max_cache_len=8) for _ in range(2))
    model(ids[0], past_key_values=own), model(ids[0], past_key_values=theirs)
    step = capture(lambda token: model(token, past_key_values=own).logits, (ids[0],))
    for token in ids:
        assert_same(step(token), model(token, past_key_values=theirs).logits)
    assert_replayed(step)


SCRIPT = """
import sys, dataclasses, torch
from orchestrator import Orchestrator, capture

@dataclasses.dataclass
class Out:
    y: torch.Tensor

class Net(torch.nn.Linear):
    def forward(self, given):
        return Out(super().forward(given.y) * GAIN)

GAIN = 2
net, given = Net(4, 4), Out(torch.randn(3, 4))
with Orchestrator(net, device=sys.argv[1]) as ranks:
    for step in (ranks.capture((given,), batch=[4]), capture(net, (given,), batch=[4])):
        out = step(given)
        assert type(out) is Out and torch.allclose(out.y, net(given).y, atol=1e-5) and step.buckets[0].hits == 1
"""


def test_classes_of_a_script_without_a_main_guard(device, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, tmp_path / "script.py", device], check=True)


def running_total(self, x):
    return x + self.total.add_(x.mean((0, 1)))


TOLERANCES = {"cpu": 1e-4, "cuda": 1e-2}
# Each takes and gives [batch, seq, WIDTH], and says which dimensions it mixes.
BLOCKS = [
    (mlp, ""),
    (Heads, ""),
    (lambda: nn.LayerNorm(WIDTH), ""),
    (lambda: Around(lambda self, x: self.gru(x)[0], gru=nn.GRU(WIDTH, WIDTH, batch_first=True)), ""),
    (lambda: Around(lambda self, x: x.cumsum(1)), ""),
    (lambda: Around(lambda self, x: x[:, ::2]), ""),
    (lambda: Around(lambda self, x: x.clone().mul_(self.linear(x).sigmoid_())), ""),
    (lambda: Around(lambda self, x: x + torch.arange(x.shape[1], device=x.device)[:, None].sin()), ""),
    (lambda: Around(lambda self, x: x + x.mean(1, keepdim=True)), "seq"),
    (lambda: Around(lambda self, x: x.roll(1, 1)), "seq"),
    (lambda: Around(lambda self, x: x + x.amax(0)), "batch"),
    (lambda: Around(lambda self, x: x + x.cumsum(0).tanh()), "batch"),
    (lambda: Around(running_total, total=torch.zeros(WIDTH)), "batch seq"),
    (lambda: Around(lambda self, x: x if x.sum() > 0 else -x), "batch seq"),
]


@pytest.mark.parametrize("seed", range(24))
def test_generated_modules_and_shapes_match_eager(device, seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    blocks = chance.choices(BLOCKS[:8] if seed % 2 else BLOCKS, k=chance.randint(1, 4))
    module = nn.Sequential(*(make() for make, _ in blocks)).to(device)
    twin = copy.deepcopy(module)
    rows, lengths = sorted(chance.sample(range(1, 7), 2)), sorted(chance.sample(range(2, 11), 2))
    example = torch.randn(chance.randint(1, 6), chance.randint(1, 10), WIDTH, device=device)
    step = capture(module, (example,), dynamic={0: {0: Dim("batch", rows), 1: Dim("seq", lengths)}})
    shapes = [(chance.randint(1, 2 * rows[-1]), chance.randint(1, lengths[-1])) for _ in range(5)]
    for shape in chance.choices(shapes, k=14):
        x = torch.randn(*shape, WIDTH, device=device) * chance.choice([0.1, 1, 3])
        agrees(step, twin, x.mT.contiguous().mT if chance.random() < 0.3 else x, tolerance=TOLERANCES[device])
    assert_same(module.state_dict(), twin.state_dict())
    if not any(mixes for _, mixes in blocks):
        assert_replayed(step)
        assert hits(step) >= 14


def test_a_model_may_be_the_first_to_import_the_compiler():
    code = """if True:
        import sys, torch, orchestrator
        def function(x):
            return torch.compile(lambda x: x.sin() * 2, backend="eager")(x)
        x, compile = torch.randn(4), torch.compile
        assert "torch._dynamo" not in sys.modules
        step = orchestrator.capture(function, (x,), batch=[4], strict=True)
        torch.testing.assert_close(step(x), x.sin() * 2)
        assert torch.compile is compile and step.buckets[0].hits == 1
        assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(())) == 1
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "dynamo" not in done.stderr, done.stderr


def test_a_layer_that_the_user_has_compiled_is_recorded_as_written(device):
    graphs = []
    layer = torch.compile(nn.Linear(4, 4).to(device), backend=lambda graph, inputs: graphs.append(graph) or graph)
    module, x = nn.Sequential(layer), torch.randn(2, 4, device=device)
    step = capture(module, (x,))
    agrees(step, module, x)
    assert_replayed(step)
    assert len(graphs) == 1
