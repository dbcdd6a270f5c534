"""`BreakableGraph`, and breaks inside captured steps, on both back ends."""

import gc
import itertools
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from orchestrator import (
    BreakableGraph,
    CaptureError,
    CaptureWarning,
    OrchestratorError,
    UsageError,
    break_graph,
    capture,
    eager_on_graph,
)
from support import tiny


@pytest.fixture
def x(device):
    return torch.arange(4.0, device=device)


def captured(body, **options):
    graph = BreakableGraph()
    with graph.capture(**options):
        result = body()
    return graph, result


def test_without_breaks_it_is_a_plain_graph_whose_body_takes_effect_once(x):
    calls, total = [], torch.zeros_like(x)
    graph, y = captured(lambda: calls.append(1) or total.add_(x) * 2)
    assert y.tolist() == [0, 2, 4, 6]
    x.fill_(1)
    graph.replay()
    assert (y.tolist(), calls, graph.breaks) == ([2, 4, 6, 8], [1], [])
    with pytest.raises(UsageError, match="already"):
        graph.capture().__enter__()
    graph.reset()
    with pytest.raises(UsageError, match="reset"):
        graph.replay()


def test_a_break_runs_on_every_replay_and_sees_real_values(x):
    seen = []

    @eager_on_graph
    def inner(t):
        return t / t.max().item()

    @eager_on_graph
    def outer(t):
        seen.append(t.tolist())
        return inner(t)

    @eager_on_graph(enable=False)
    def plain(t):
        seen.append("plain")
        return t + 1

    def body():
        y = outer(x + 1)
        break_graph()
        return plain(y)

    graph, y = captured(body)
    x.fill_(7)
    graph.replay()
    assert y.tolist() == [2] * 4
    assert seen == [[1, 2, 3, 4], "plain", [8] * 4]
    assert len(graph.breaks) == 2
    assert torch.equal(body(), y)


@dataclass
class Fields:
    tensor: torch.Tensor
    count: int


@dataclass(slots=True)
class Slots:
    tensor: torch.Tensor
    count: int


WRAPPINGS = {
    "slots": (Slots, lambda r: r.tensor, lambda r: r.count),
    "namespace": (lambda t, n: SimpleNamespace(tensor=t, count=n), lambda r: r.tensor, lambda r: r.count),
    "nested": (lambda t, n: (t, OrderedDict(count=n)), lambda r: r[0], lambda r: r[1]["count"]),
    "tuple": (lambda t, n: (t, None, [t * 0]), lambda r: r[0], None),
    "dict": (lambda t, n: {"tensor": t, "count": n}, lambda r: r["tensor"], lambda r: r["count"]),
    "object": (Fields, lambda r: r.tensor, lambda r: r.count),
}


@pytest.mark.parametrize("kind", WRAPPINGS)
def test_tensors_are_written_back_and_other_fields_updated(x, kind):
    wrap, tensor, count = WRAPPINGS[kind]
    split = eager_on_graph(lambda t: wrap(t * 2, int(t.sum())))
    graph, (y, result) = captured(lambda: (tensor(result := split(x + 0)) + 1, result))
    gc.collect()
    x.fill_(5)
    graph.replay()
    assert y.tolist() == [11] * 4
    assert count is None or count(result) == 20
    assert kind != "object" or type(result) is Fields


@pytest.mark.parametrize(
    ("split", "use"),
    [
        (lambda t: t[t > 1], lambda r: r + 1),
        (lambda t: int(t.sum()), lambda r: r),
        (lambda t: (t, int(t.sum())), lambda r: r[0] * r[1]),
        (lambda t: {"tensor": t, "count": int(t.sum())}, lambda r: r["tensor"] * r["count"]),
        (lambda t: {"tensor": t, "count": int(t.sum())}, lambda r: Fields(**r).count),
        (lambda t: Fields(t, int(t.sum())), lambda r: r.tensor * r.count),
    ],
)
def test_a_changed_shape_or_a_baked_in_value_is_never_used(x, split, use):
    graph, _ = captured(lambda: use(eager_on_graph(split)(x)))
    graph.replay()
    x.fill_(5)
    with pytest.raises(OrchestratorError, match="the break"):
        graph.replay()


def test_a_result_that_is_thrown_away_may_change(x):
    sums, note = [], eager_on_graph(lambda t: sums.append(t.sum().item()) or sums[-1])

    def body():
        note(x)
        return x * 2

    graph, y = captured(body)
    x.fill_(5)
    graph.replay()
    assert (sums, y.tolist()) == ([6, 20], [10] * 4)


def grows_a_list(x):
    total, features = eager_on_graph(sum), [x + 1]
    for _ in range(2):
        features.append(total(features) * 2)
    return features[-1]


def sets_a_field(x):
    scale, context = eager_on_graph(lambda t, context: t * context.layer), SimpleNamespace()
    for context.layer in (2, 3):
        x = scale(x + 1, context)
    return x


def maps(x):
    results = []
    results.extend(map(eager_on_graph(torch.neg), [x, x + 1]))
    return results[0] * results[1]


def autocasts(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return eager_on_graph(torch.matmul)(x[:, None] + 1, x[None]) * 2


@pytest.mark.parametrize("body", [grows_a_list, sets_a_field, maps, autocasts])
def test_a_break_is_called_again_as_it_was_called_at_the_capture(x, body):
    graph, y = captured(lambda: body(x))
    x.fill_(5)
    graph.replay()
    assert torch.equal(y, body(x))


def test_a_break_that_starts_to_return_its_argument_is_not_written_through_silently(x):
    def body():
        hidden = x + 1
        y = eager_on_graph(lambda t: t if t[0] > 2 else t * 2)(hidden)
        return y.add_(1) + hidden

    graph, _ = captured(body)
    x.fill_(5)
    with pytest.raises(OrchestratorError, match="its own argument"):
        graph.replay()


def test_what_a_break_does_to_an_object_lasts_in_padded_calls_too(device):
    log, note = [], eager_on_graph(lambda t, log: log.append(len(t)) or t * 2)
    module = Reader(lambda self, t: note(t + 1, log) + 1)
    step = capture(module, (torch.randn(8, 2, device=device),), batch=[8], strict=True)
    for rows in (8, 5, 3):
        step(torch.randn(rows, 2, device=device))
    assert (log[-3:], step.misses) == ([8, 5, 3], {})


def test_writing_back_never_touches_a_tensor_that_the_break_only_returned(x):
    table = [torch.zeros_like(x), torch.ones_like(x)]
    graph, y = captured(lambda: eager_on_graph(lambda t: table[int(t[0])])(x) + 1)
    x.fill_(1)
    graph.replay()
    assert (y.tolist(), table[0].tolist()) == ([2] * 4, [0] * 4)


@pytest.mark.parametrize("body", [lambda x: x.sum().item(), lambda x: x.nonzero(), eager_on_graph(lambda x: 1 / 0)])
def test_a_failed_capture_leaves_nothing_behind(x, body):
    graph = BreakableGraph()
    with pytest.raises((RuntimeError, ZeroDivisionError)), graph.capture():
        body(x + 1)
    assert gc.isenabled()
    assert not x.is_cuda or torch.cuda.current_stream() == torch.cuda.default_stream()
    with graph.capture():
        y = x + torch.rand_like(x)
    first = y.clone()
    graph.replay()
    assert not torch.equal(y, first)


@pytest.mark.gpu
@pytest.mark.parametrize("by_event", [False, True])
def test_work_forked_before_a_break_may_be_joined_after_it(by_event):
    x, side = torch.ones(1 << 20, device="cuda"), torch.cuda.Stream()

    def body():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            forked = x * 2
        event = side.record_event()
        y = eager_on_graph(lambda t: t + t[0].item())(x + 1)
        torch.cuda.current_stream().wait_event(event) if by_event else torch.cuda.current_stream().wait_stream(side)
        return y + forked

    graph, y = captured(body, stream=torch.cuda.Stream(), pool=torch.cuda.graph_pool_handle())
    x.fill_(3)
    graph.replay()
    assert y.unique().tolist() == [14]


@pytest.mark.gpu
def test_segments_share_memory():
    x, peek = torch.ones(16 << 20, dtype=torch.uint8, device="cuda"), eager_on_graph(lambda t: t[:1] + 1)

    def body():
        y = x
        for _ in range(32):
            y = y + 1
            y = y + peek(y) * 0
        return y

    graph, y = captured(body)
    x.fill_(2)
    graph.replay()
    assert y.unique().tolist() == [34]
    assert graph.memory_bytes <= 6 * x.nbytes


class Cached(nn.Module):
    """Like attention: a break that takes rows, their positions and their slots, and writes a cache."""

    seen = ()

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("cache", torch.zeros(16, 3))

    @eager_on_graph
    def store(self, rows, places):
        type(self).seen = len(rows), places["slots"].tolist()
        self.cache[places["slots"]] = rows
        return rows - rows.mean(0)

    def forward(self, x, slots):
        return self.layer(self.store(self.layer(x), {"slots": slots + 1}))


@pytest.mark.parametrize("eager_segments", [False, True])
def test_in_a_padded_step_a_break_sees_only_the_real_rows(device, eager_segments):
    module, twin = Cached().to(device), Cached().to(device).requires_grad_(False)
    twin.load_state_dict(module.state_dict())
    example = torch.randn(8, 3, device=device), torch.arange(8, device=device)
    step = capture(module, example, batch=[8], strict=True, eager_segments=eager_segments)
    runs = []
    with nn.modules.module.register_module_forward_hook(lambda called, *_: runs.append(called)):
        for rows in (5, 8, 2):
            arguments = torch.randn(rows, 3, device=device), torch.arange(rows, device=device) + rows - 2
            y, seen = step(*arguments), Cached.seen
            torch.testing.assert_close((y, module.cache), (twin(*arguments), twin.cache))
            assert seen == Cached.seen
    assert (module.layer in runs) == eager_segments
    assert [(bucket.mode, bucket.segments, bucket.hits) for bucket in step.buckets] == [("breakable", 2, 3)]


class Select(nn.Module):
    def forward(self, x):
        return x[x > 0]


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.select = read, Select()

    def forward(self, x):
        return self.read(self, x)


READS = {
    "item": lambda self, x: x / x.abs().max().item(),
    "tolist": lambda self, x: x * max(x[0].tolist()),
    "numpy": lambda self, x: x + float(x.cpu().numpy().std()),
    "nonzero": lambda self, x: x + len((x > 0).nonzero()),
    "branch": lambda self, x: x + 1 if x.sum() > 0 else x - 1,
    "shape from a smaller module": lambda self, x: x + self.select(x).sum(),
}


@pytest.mark.parametrize("kind", READS)
def test_the_smallest_module_with_fixed_outputs_becomes_a_break(device, kind):
    module = nn.Sequential(nn.Linear(6, 6), nn.Sequential(nn.Tanh(), Reader(READS[kind])), nn.Linear(6, 6))
    module, example = module.to(device).requires_grad_(False), torch.randn(4, 6, device=device)
    with pytest.raises(CaptureError, match=r"test_breaks.py:\d+"):
        capture(module, (example,), strict=True)
    with pytest.warns(CaptureWarning, match="breakable"):
        step = capture(module, (example,), batch=[4])
    for rows in (4, 3, 1, 4):
        x = 3 * torch.randn(rows, 6, device=device)
        torch.testing.assert_close(step(x), module(x))
    ((name,),) = [bucket.breaks for bucket in step.buckets]
    assert name == f"1.1 ({__file__}:{Reader.forward.__code__.co_firstlineno})"
    assert not step.misses


@pytest.mark.parametrize("turns", [(1, 2), (2, 1), (1, 2, 3), (1, 2, 1, 1)])
def test_operators_that_change_from_call_to_call_become_a_break(device, turns):
    counts = itertools.cycle(turns)  # No snapshot can look into it.

    def negated_in_pairs(self, x):
        for _ in range(2 * next(counts)):
            x = -x
        return x

    module, x = nn.Sequential(nn.Tanh(), Reader(negated_in_pairs)), torch.randn(4, 6, device=device)
    with pytest.warns(CaptureWarning, match=r"from call to call.*test_breaks.py:\d+|test_breaks.py:\d+.*call to call"):
        step = capture(module, (x,))
    assert step.buckets[0].breaks[0].startswith("1 (")
    torch.testing.assert_close(step(x), x.tanh())


@pytest.mark.filterwarnings("ignore::orchestrator.CaptureWarning")
def test_a_value_that_has_kept_changing_is_not_baked_in_when_it_pauses(device):
    factors = itertools.chain([3, 2], itertools.repeat(1, 50), itertools.repeat(5))
    module, x = nn.Sequential(Reader(lambda self, x: x * next(factors))), torch.randn(4, 6, device=device)
    step = capture(module, (x,))
    results = [step(x) for _ in range(50)]
    assert torch.equal(results[0], x) and torch.equal(results[-1], 5 * x)


def test_a_count_that_no_trial_input_changes_is_still_not_taken_for_fixed(device):
    module = nn.Sequential(Reader(lambda self, x: x + self.select(x.abs() + 1).sum())).to(device)
    with pytest.warns(CaptureWarning, match="breakable"):
        step = capture(module, (torch.randn(4, 6, device=device),))
    assert step.buckets[0].breaks[0].startswith("0 (")


def test_a_plain_field_that_the_step_returns_is_never_stale(device):
    measure = eager_on_graph(lambda x: {"doubled": x * 2, "overflow": bool(x.max() > 100)})
    step = capture(lambda x: measure(x + 1), (torch.ones(4, device=device),))
    assert [step(torch.full((4,), size, device=device))["overflow"] for size in (1.0, 1e3)] == [False, True]


def test_a_rare_branch_never_writes_its_state_twice(device):
    def rarely(self, x):
        if x.max() > 100:
            self.count += 1
            return x[:1]
        return x

    reader = Reader(rarely)
    reader.register_buffer("count", torch.zeros(()))
    with pytest.warns(CaptureWarning, match="breakable"):
        step = capture(nn.Sequential(nn.ReLU(), reader).to(device), (torch.ones(4, device=device),))
    with pytest.raises(OrchestratorError, match="not run again"):
        step(torch.full((4,), 1e3, device=device))
    assert reader.count == 1


def test_a_step_whose_break_changes_shape_answers_eagerly(device):
    select = eager_on_graph(lambda x: x[x < 100])
    step = capture(lambda x: select(x).sum(), (torch.ones(4, device=device),))
    assert step(torch.tensor([1.0, 2, 300, 4], device=device)) == 7
    assert step.misses.total() == 1


@pytest.mark.parametrize(("family", "breaks"), [("mixtral", 2), ("llama", 0), ("gpt2", 0)])
def test_stock_models_get_the_breaks_that_they_need_and_no_more(device, family, breaks, recwarn):
    model = tiny(family, use_cache=False).to(device).requires_grad_(False)
    if breaks:
        model.set_experts_implementation("eager")

    def inputs(rows):
        ids = torch.randint(211, (rows, 9), device=device)
        return {"input_ids": ids, "attention_mask": (torch.arange(9, device=device) < 7).long().repeat(rows, 1)}

    step = capture(model, inputs(2), batch=[4])
    for given in map(inputs, (4, 3, 1)):
        torch.testing.assert_close(step(**given).logits, model(**given).logits, atol=1e-4, rtol=1e-4)
    assert [(bucket.mode, bucket.segments) for bucket in step.buckets] == [
        ("breakable" if breaks else "full", breaks + 1)
    ]
    assert all(".mlp.experts (" in name for name in step.buckets[0].breaks)
    assert not step.misses
