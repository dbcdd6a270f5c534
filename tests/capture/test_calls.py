"""What a call takes and gives, in this process and on a rank."""

import copy
import random
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from modules import WIDTH, Around, Batch, Decode, Pair, agrees, assert_replayed, assert_same, hits, mlp, modes
from orchestrator import CaptureError, CaptureWarning, Dim, Orchestrator, RankError, UsageError, capture

pytestmark = pytest.mark.filterwarnings("ignore::orchestrator.CaptureWarning")


def nested(self, batch, bounds):
    y = self.linear(batch.features) * batch.scale + batch.extras["shift"][0]
    return {"clamped": Pair(y.minimum(bounds.low), y.maximum(bounds.high)), "rest": [Batch(y, {}), None, "a", y.max(1)]}


def outputs(self, given):
    return type(given)(last_hidden_state=self.linear(given.last_hidden_state), attentions=(given[0] * 2,))


def in_place(self, x, total):
    total.add_(self.linear(x))
    return x.relu_()


def through_data(self, x):
    x.data.mul_(float(x.sum()))


def appends(self, x, log):
    log.append(self.linear(x))
    return len(log)


def counts(self, x):
    self.calls += 1
    return self.linear(x) * (1 + self.calls // 4)


def rebinds(self, x):
    self.hidden = torch.tanh(self.linear(x) + self.hidden)
    return self.hidden


def accumulates(self, x):
    return self.total.add_(self.linear(x).sum(0))


def starts_late(self, x):
    if self.seen is None:
        self.seen = torch.zeros((), device=x.device)
    self.seen += 1
    return self.linear(x) * (self.seen > 3)


def regrows(self, x):
    if len(self.table) < len(x):
        self.table = torch.arange(len(x), device=x.device, dtype=x.dtype)
    return self.linear(x) + self.table[: len(x), None]


def resizes(self, x):
    if len(self.workspace) < len(x):
        self.workspace.resize_(len(x), WIDTH)
    return torch.mul(self.linear(x), 2, out=self.workspace[: len(x)]) + 1


def zoo():
    torch.manual_seed(0)
    return nn.ModuleDict(
        {
            "mlp": mlp(),
            "nested": Around(nested),
            "outputs": Around(outputs),
            "in_place": Around(in_place),
            "through_data": Around(through_data),
            "appends": Around(appends),
            "scaled": Around(lambda self, x, by=1, negate=False: self.linear(-x if negate else x) * by),
            "identity": Around(lambda self, x: (x, self.linear.bias)),
            "counts": Around(counts, calls=0),
            "rebinds": Around(rebinds, hidden=torch.zeros(4, WIDTH)),
            "accumulates": Around(accumulates, total=torch.zeros(WIDTH)),
            "starts_late": Around(starts_late, seen=None),
            "regrows": Around(regrows, table=torch.zeros(0)),
            "resizes": Around(resizes, workspace=torch.zeros(1, WIDTH)),
            "decode": Decode(),
            "norm": nn.BatchNorm1d(WIDTH),
            "branches": Around(lambda self, x: self.linear(x) if x.sum() > 0 else x),
            "selects": Around(lambda self, x: self.linear(x)[x[:, 0] > 0]),
            "numpy": Around(lambda self, x: x * float(numpy.abs(x.cpu().numpy()).max())),
            "python_random": Around(lambda self, x: x + random.random()),
            "dropout": nn.Dropout(0.5),
            "draws": Around(lambda self, x, chance: x + torch.rand((), generator=chance)),
        }
    )


@pytest.fixture(scope="module")
def ranks(device):
    with Orchestrator(zoo(), device=device) as ranks:
        yield ranks


@pytest.fixture(params=["in-process", "on a rank"])
def host(request, device):
    """`capture` takes the name of a member of the zoo, `eager` is its twin, and `read` looks at the real zoo."""
    eager, x = zoo().to(device), lambda *rows: torch.randn(*rows, WIDTH, device=device)
    if request.param == "in-process":
        own = copy.deepcopy(eager)
        start, read = lambda name, *args, **options: capture(own[name], *args, **options), lambda look: look(own)
    else:
        ranks = request.getfixturevalue("ranks")
        start = lambda name, *args, **options: ranks.capture(*args, method=name, **options)  # noqa: E731
        read = lambda look: ranks.apply(look)["rank_0"]  # noqa: E731
    return SimpleNamespace(capture=start, eager=eager, x=x, read=read, device=device)


def test_arguments_and_results_of_any_nesting(host):
    def arguments(rows):
        return Batch(host.x(rows), {"shift": [host.x(rows)], "note": "kept"}), Pair(host.x(rows), host.x(rows))

    step = host.capture("nested", arguments(4), batch=[2, 4])
    for rows in (4, 3, 1, 9):
        agrees(step, host.eager.nested, *arguments(rows))
    assert_replayed(step)


def test_a_model_output_as_argument_and_result(host):
    from transformers.modeling_outputs import BaseModelOutput

    step = host.capture("outputs", (BaseModelOutput(host.x(4)),), batch=[4])
    given = BaseModelOutput(host.x(3))
    result = step(given)
    assert_same(result, host.eager.outputs(given))
    assert result.last_hidden_state is result["last_hidden_state"] is result[0] and result.hidden_states is None
    assert_replayed(step)


def test_any_memory_layout(host):
    step = host.capture("mlp", (host.x(8),), batch=[8])
    for x in (host.x(8).t(), host.x(16)[::2], host.x(1).expand(5, -1), host.x(9)[2:], host.x(3).requires_grad_()):
        assert_same(step(x), host.eager.mlp(x))
    assert_replayed(step)


@pytest.mark.parametrize("kinds", ["int64 int64", "float16 float32 bool", "bool bool", "int32 uint8"])
def test_each_argument_reaches_its_own_buffer(device, kinds):
    def given(rows):
        dtypes = [getattr(torch, kind) for kind in kinds.split()]
        return [torch.randint(3, (rows, 3 + n), device=device).to(dtype) for n, dtype in enumerate(dtypes)]

    def joined(*parts):
        return torch.cat([part.float() for part in parts], 1)

    step = capture(joined, tuple(given(8)), batch=[8])
    for parts in (given(8), given(5), [part[::2] for part in given(16)]):
        assert torch.equal(step(*parts), joined(*parts))
    assert_replayed(step)


def test_inputs_on_the_cpu_reach_any_device(host):
    step, x = host.capture("mlp", (host.x(4).cpu(),), batch=[4]), host.x(3)
    assert_same(step(x.cpu()).to(host.device), host.eager.mlp(x))
    assert_replayed(step)


def test_results_belong_to_the_caller(host):
    step, inputs = host.capture("identity", (host.x(4),), batch=[4]), [host.x(rows) for rows in (4, 2, 4)]
    results = [step(x) for x in inputs]
    results[0][1].zero_()
    for x, result in zip(inputs[1:], results[1:], strict=True):
        assert_same(result, host.eager.identity(x))
    assert_same(results[0][0], inputs[0])
    assert_replayed(step)


@pytest.mark.parametrize("mode", ["auto", "eager"])
def test_a_result_that_is_the_state_survives_later_calls(host, mode):
    step, x = host.capture("accumulates", (host.x(4),), mode=mode), host.x(4)
    first = step(x)
    kept = first.clone()
    assert not torch.equal(step(x), kept) and torch.equal(first, kept)


def test_an_argument_changed_in_place_is_changed_for_the_caller(host):
    example = host.x(4), host.x(4)
    before = copy.deepcopy(example)
    step = host.capture("in_place", example, batch=[4])
    assert_same(example, before)
    for rows in (4, 2):
        agrees(step, host.eager.in_place, host.x(rows), host.x(rows))
    assert_replayed(step)
    agrees(step, host.eager.in_place, host.x(6), host.x(6))
    shared = host.x(4)
    agrees(step, host.eager.in_place, shared, shared)


def test_eager_calls_change_arguments_too(host):
    agrees(host.capture("through_data", (host.x(4),)), host.eager.through_data, host.x(4))
    step = host.capture("appends", (host.x(4), []))
    assert "changes an argument" in step.buckets[0].reason
    agrees(step, host.eager.appends, host.x(4), [])


def test_arguments_that_are_no_tensors_are_not_baked_in(host):
    step, x = host.capture("scaled", (host.x(4), 2)), host.x(4)
    for options in ({"by": 2}, {"by": 3}, {"by": 2, "negate": True}, {"by": 0.0}):
        agrees(step, host.eager.scaled, x, **options)
    agrees(step, host.eager.scaled, x, 2)
    assert hits(step) == 1


def test_a_scalar_on_the_cpu_is_not_baked_in(host):
    step = host.capture("scaled", (host.x(4), torch.tensor(2.0)))
    for by in (3.0, -1.0):
        agrees(step, host.eager.scaled, host.x(4), torch.tensor(by))
    assert_replayed(step)


@pytest.mark.parametrize(("name", "why"), [("counts", "calls"), ("rebinds", "hidden"), ("starts_late", "seen")])
def test_attributes_that_forward_changes_are_not_baked_in(host, name, why):
    with pytest.warns(CaptureWarning, match=f"changes the attribute .*{why}"):
        step = host.capture(name, (host.x(4),))
    assert modes(step) <= {"eager", "breakable"} and why in step.buckets[0].reason
    for _ in range(6):
        agrees(step, host.eager[name], host.x(4))


def test_a_buffer_that_a_later_shape_regrows(host):
    step = host.capture("regrows", (host.x(4),), batch=[2, 8])
    for rows in (2, 8, 2):
        agrees(step, host.eager.regrows, host.x(rows))
    assert_replayed(step)
    agrees(step, host.eager.regrows, host.x(300))  # This runs eagerly, and replaces the buffer under the graphs.
    for rows in (8, 2):
        agrees(step, host.eager.regrows, host.x(rows))
    assert hits(step) == 5


def test_a_workspace_that_is_resized_in_place(host):
    step = host.capture("resizes", (host.x(4),), batch=[2, 8])
    assert "workspace" in step.buckets[0].reason
    for rows in (2, 8, 300, 2):
        agrees(step, host.eager.resizes, host.x(rows))


def test_state_is_found_and_left_as_it_was(host):
    step = host.capture("decode", (host.x(2),))
    assert host.read(lambda zoo: (int(zoo.decode.position), bool(zoo.decode.cache.any()))) == (0, False)
    for _ in range(5):
        agrees(step, host.eager.decode, host.x(2))
    assert host.read(lambda zoo: int(zoo.decode.position)) == 5
    assert_replayed(step)


def test_batch_norm_in_training_keeps_its_statistics_and_is_never_padded(host):
    step = host.capture("norm", (host.x(4),), batch=[1, 4, 8])
    assert [bucket.mode for bucket in step.buckets] == ["eager", "full", "full"], step.report()
    for rows in (4, 8, 3, 3, 3, 3, 20):
        agrees(step, host.eager.norm, host.x(rows))
    assert hits(step) == 4
    state = host.read(lambda zoo: dict(zoo.norm.named_buffers()))
    assert_same({name: value.to(host.device) for name, value in state.items()}, dict(host.eager.norm.named_buffers()))
    with pytest.raises((ValueError, RankError), match="more than 1 value"):
        step(host.x(1))


@pytest.mark.parametrize("name", ["branches", "selects", "numpy"])
def test_what_reads_values_runs_eagerly_and_says_where(host, name):
    step = host.capture(name, (host.x(4).abs(),))
    assert modes(step) != {"full"} and "test_calls.py" in step.buckets[0].reason
    for x in (host.x(4).abs(), -host.x(4).abs(), host.x(4)):
        agrees(step, host.eager[name], x)
    with pytest.raises(CaptureError, match=r"test_calls\.py"):
        host.capture(name, (host.x(4),), mode="full", strict=True)


def test_pythons_random_numbers_are_not_baked_in(host):
    step, x = host.capture("python_random", (host.x(4),)), host.x(4)
    assert "random" in step.buckets[0].reason and not torch.equal(step(x), step(x))


def test_replays_draw_fresh_numbers(host):
    step, x = host.capture("dropout", (host.x(64),)), host.x(64)
    first, second = step(x), step(x)
    assert not torch.equal(first, second) and 0.3 < (first == 0).float().mean() < 0.7
    assert_same(first, 2 * x * (first != 0))
    assert_replayed(step)


def test_a_generator_among_the_arguments_advances(host):
    own, twin, x = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1), host.x(4)
    step = host.capture("draws", (x, own))
    assert "Generator" in step.buckets[0].reason
    for _ in range(2):
        assert_same(step(x, own), host.eager.draws(x, twin))


def test_autocast_is_followed(host):
    step, x = host.capture("mlp", (host.x(4),)), host.x(4)
    with torch.autocast(host.device, torch.bfloat16):
        for _ in range(4):
            agrees(step, host.eager.mlp, x, tolerance=2e-2)
    assert hits(step) == 2
    agrees(step, host.eager.mlp, x)


def test_an_input_that_eager_rejects_gets_its_error(host):
    step = host.capture("mlp", (host.x(4),), batch=[4])
    for _ in range(4):
        with pytest.raises((RuntimeError, RankError), match="shapes cannot be multiplied"):
            step(host.x(4)[:, :5])
    with pytest.raises((TypeError, RankError), match="unexpected keyword"):
        step(host.x(4), colour=1)
    with pytest.raises(CaptureError, match=r"(?s)eager execution.*shapes cannot be multiplied"):
        host.capture("mlp", (host.x(4)[:, :5],), batch=[2, 4])
    agrees(step, host.eager.mlp, host.x(0))
    agrees(step, host.eager.mlp, host.x(3))


def test_submit_and_map(host):
    step, inputs = host.capture("mlp", (host.x(4),), batch=[4]), [host.x(rows) for rows in (1, 9, 4)]
    assert_same(step.map([inputs[0], (inputs[1],), inputs[2]]), [host.eager.mlp(x) for x in inputs])
    expected, future = host.eager.mlp(inputs[0]), step.submit(inputs[0])
    inputs[0].zero_()
    assert_same(future.result(), expected)


def test_the_report_counts_hits_and_misses(host):
    step = host.capture("mlp", (host.x(4),), batch=[2, 4])
    step(host.x(1)), step(host.x(2)), step(host.x(3, 2)), step(host.x(0))
    report = step.report().to_dict()
    assert [bucket["hits"] for bucket in report["buckets"]] == [2, 0]
    assert report["misses"] == {"another shape than the example's": 1, "it is empty": 1}
    for bucket in report["buckets"]:
        assert bucket["segments"] == 1 and bucket["error"] < 1e-5 and bucket["speedup"] > 0 < bucket["memory_bytes"]
    assert "batch=2" in str(step.report()) and "1 ran eagerly: it is empty" in str(step.report())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": []}, "needs a list of sizes"),
        ({"batch": [0]}, "whole number"),
        ({"dynamic": {"y": {0: Dim("rows", [1])}}}, "dynamic names 'y'"),
        ({"dynamic": {0: {2: Dim("rows", [1])}}}, "has 2 axes"),
        ({"dynamic": {0: Dim("rows", [1])}}, "must map axes"),
        ({"mode": "fast"}, "mode must be"),
        ({"state": ["nothing"]}, "no tensor of the model"),
    ],
)
def test_bad_options_are_refused(host, options, message):
    with pytest.raises(UsageError, match=message):
        host.capture("mlp", (host.x(4),), **options)
