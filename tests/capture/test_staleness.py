"""The module stays the user's after an in-process capture, and graphs must follow what the user does to it."""

import copy
import types

import pytest
import torch
from torch import nn

from modules import WIDTH, Around, agrees, assert_replayed, assert_same, hits, modes
from orchestrator import capture
from orchestrator_workers import compat

pytestmark = pytest.mark.filterwarnings("ignore::orchestrator.CaptureWarning")

GAIN = 1.0
CALLS = []


class Slotted:
    __slots__ = ("shift",)


class Settable(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.act = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()
        self.scale, self.steps, self.config, self.slotted = 1, [1.0], types.SimpleNamespace(shift=0.0), Slotted()
        self.slotted.shift = 0.0
        self.register_buffer("terms", torch.ones(4))

    def forward(self, x):
        CALLS.append(None)
        y = self.act(self.norm(self.linear(x))) ** self.power * self.scale * GAIN
        return y + sum(self.steps) + self.config.shift + self.slotted.shift + self.terms.sum()


def weight_like(module):
    return torch.randn_like(module.linear.weight)


CHANGES = {
    "weights in place": lambda m, _: m.linear.weight.detach().mul_(2),
    "weights through data": lambda m, _: m.linear.weight.data.mul_(2),
    "data rebound": lambda m, _: setattr(m.linear.weight, "data", weight_like(m)),
    "data transposed": lambda m, _: setattr(m.linear.weight, "data", m.linear.weight.data.t()),
    "data shortened": lambda m, _: setattr(m.terms, "data", m.terms.data[:2]),
    "parameter rebound": lambda m, _: setattr(m.linear, "weight", nn.Parameter(weight_like(m))),
    "state dict assigned": lambda m, _: m.load_state_dict({"linear.weight": weight_like(m)}, strict=False, assign=True),
    "buffer rebound": lambda m, _: setattr(m, "terms", m.terms * 2),
    "bias removed": lambda m, _: setattr(m.linear, "bias", None),
    "module replaced": lambda m, _: setattr(m, "act", nn.Tanh()),
    "number": lambda m, _: setattr(m, "scale", 3),
    "number deep down": lambda m, _: setattr(m.norm, "eps", 1.0),
    "list": lambda m, _: m.steps.append(2.0),
    "object": lambda m, _: setattr(m.config, "shift", 1.0),
    "slot": lambda m, _: setattr(m.slotted, "shift", 1.0),
    "train": lambda m, _: m.train(),
    "hook": lambda m, _: m.linear.register_forward_hook(lambda _, __, y: y * 2),
    "pre-hook": lambda m, _: m.register_forward_pre_hook(lambda _, args: (-args[0],)),
    "forward patched": lambda m, _: setattr(m.act, "forward", torch.sin),
    "class attribute": lambda _, patch: patch.setattr(Settable, "power", 2),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_capture_is_followed(device, monkeypatch, change):
    module, x = Settable().to(device).eval(), torch.randn(4, WIDTH, device=device)
    step = capture(module, (x,), batch=[4])
    before = step(x)
    CHANGES[change](module, monkeypatch)
    after = step(x)
    assert not torch.allclose(after, before)
    assert_same(after, module(x))
    assert_replayed(step)


def test_a_replay_runs_none_of_the_modules_python(device):
    module, x = Settable().to(device).eval(), torch.randn(4, WIDTH, device=device)
    step = capture(module, (x,), batch=[4])
    module(x)
    CALLS.clear()
    module.scale = 1
    step(x), step(x[:2])
    assert not CALLS


def test_rows_that_stop_being_independent_are_no_longer_split_or_padded(device):
    module, x = Settable().to(device).eval(), torch.randn(11, WIDTH, device=device)
    step = capture(module, (x,), batch=[4])
    agrees(step, module, x)
    assert hits(step) == 3
    twin = copy.deepcopy(module.train())
    agrees(step, twin, x)
    agrees(step, twin, x[:3])
    assert_same(module.norm.running_mean, twin.norm.running_mean)


def test_a_module_that_keeps_changing_stops_being_captured(device):
    module, x = Settable().to(device).eval(), torch.randn(4, WIDTH, device=device)
    step = capture(module, (x,))
    for module.scale in range(2, 40):
        agrees(step, module, x)
    assert hits(step) < 15 < step.misses["its graph is being captured again"]


def test_a_function_and_what_it_closes_over(device):
    layer, x, gain, calls = nn.Linear(WIDTH, WIDTH).to(device), torch.randn(4, WIDTH, device=device), 1, 0

    def helper(y):
        return y * gain

    def function(x):
        nonlocal calls
        calls += 1
        return helper(layer(x))

    step = capture(function, (x,), batch=[2])
    assert calls == 0
    agrees(step, function, x)
    gain = 2
    agrees(step, function, x)
    layer = nn.Linear(WIDTH, WIDTH).to(device)
    agrees(step, function, x)
    assert_replayed(step)


def test_a_hook_that_keeps_activations_still_gets_them(device):
    module, kept = Settable().to(device).eval(), {}
    module.linear.register_forward_hook(lambda _, __, y: kept.update(y=y))
    step, x = capture(module, (torch.randn(4, WIDTH, device=device),)), torch.randn(4, WIDTH, device=device)
    assert "keeps a tensor in kept.y" in step.buckets[0].reason
    step(x)
    assert_same(kept["y"], x @ module.linear.weight.T + module.linear.bias)


def tick(self, x):
    self.ticks += 1
    return self.linear(x) * self.ticks


def test_only_the_part_with_a_counter_runs_eagerly(device):
    module = nn.Sequential(nn.Linear(WIDTH, WIDTH), Around(tick, ticks=0), nn.Tanh()).to(device)
    twin, x = copy.deepcopy(module), torch.randn(4, WIDTH, device=device)
    step = capture(module, (x,))
    assert modes(step) == {"breakable"} and module[1].ticks == 0
    for _ in range(3):
        agrees(step, twin, x)
    assert hits(step) == module[1].ticks == 3


def test_a_counter_that_a_break_changes_is_not_baked_in_around_it(device):
    module = Around(lambda self, x: self.inner(x) + self.inner.ticks // 3, inner=Around(tick, ticks=0)).to(device)
    twin, x = copy.deepcopy(module), torch.randn(4, WIDTH, device=device)
    step = capture(module, (x,))
    for _ in range(5):
        agrees(step, twin, x)


def test_declared_state_and_state_outside_the_module(device):
    outside = types.SimpleNamespace(total=torch.zeros(WIDTH, device=device))

    def adds(self, x):
        return outside.total.add_(x.sum(0)) + self.count.add_(1)

    module, x = Around(adds, count=torch.zeros(())).to(device), torch.ones(4, WIDTH, device=device)
    step = capture(module, (x,), state=["count"])
    assert not outside.total.any() and not module.count
    assert [float(step(x)[0]) for _ in range(3)] == [5, 10, 15]
    assert_replayed(step)


def test_a_seed_gives_eagers_numbers_and_a_capture_draws_none(device):
    module = Around(lambda self, x: nn.functional.dropout(x) + torch.randn_like(x)).to(device)
    x = torch.randn(4, WIDTH, device=device)
    torch.manual_seed(3)
    expected = [module(x), module(x)]
    torch.manual_seed(3)
    step = capture(module, (x,))
    assert_same([step(x), step(x)], expected)
    assert_replayed(step)


def test_weights_stay_live_under_autocast(device):
    module, x = nn.Linear(WIDTH, WIDTH).to(device), torch.randn(4, WIDTH, device=device)
    with torch.autocast(device, torch.bfloat16):
        module(x)
        step = capture(module, (x,))
    module.weight.data.neg_()
    with torch.autocast(device, torch.bfloat16):
        agrees(step, module, x, tolerance=2e-2)
    assert_replayed(step)


def test_frozen_weights_may_be_packed(device):
    module, x = nn.Linear(256, 256).to(device), torch.randn(4, 256, device=device)
    live, frozen = capture(module, (x,)), capture(module, (x,), frozen=True)
    agrees(frozen, module, x)
    assert not live.buckets[0].optimised and frozen.buckets[0].optimised == (device == "cpu")


def test_a_read_that_no_recording_sees_fails_the_verification():
    def hidden(self, x):
        with compat.unrecorded():
            first = float(x[0, 0])
        return self.linear(x) * first

    module = Around(hidden)
    step = capture(module, (torch.randn(4, WIDTH),))
    assert modes(step) == {"eager"} and "differs from eager" in step.buckets[0].reason
    agrees(step, module, torch.randn(4, WIDTH))


def test_a_module_that_is_given_another_class(device):
    module, x = nn.Sequential(nn.ReLU()), torch.randn(2, 4, device=device)
    step = capture(module, (x,))
    module[0].__class__ = nn.Tanh
    agrees(step, module, x)


def test_versions_follow_every_kind_of_change_to_any_dictionary():
    dicts = [{"a": n, "b": 0} for n in range(2000)]
    read = compat.dict_versions(dicts)
    for number, change in enumerate([lambda d: d.update(a=-1), lambda d: d.update(c=1), dict.popitem, dict.clear] * 5):
        before = read()
        assert read() == before
        change(dicts[number * 105])
        assert read() != before
