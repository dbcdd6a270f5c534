"""The CPU kernels beyond the shared contract: bound calls, threads, other processors and the disk cache."""

import gc
import os
import platform
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from orchestrator_workers.kernels import cpu, reference
from orchestrator_workers.kernels.cpu import launch, target

ROOT = Path(__file__).parents[2]
NAMES = list(cpu.BINDERS)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def arguments(name, seed, dtype=torch.bfloat16, rows=11):
    """Large enough for several threads. The seed changes the contents of every tensor, but no shape."""
    torch.manual_seed(seed)

    def random(*shape):
        return torch.randn(shape).to(dtype)

    if name == "rms_norm":
        return [random(rows, 7000), random(7000), 1e-5]
    if name == "linear":
        weight = random(200, 333) / 18
        packed = cpu.pack(weight, True)
        return [random(rows, 333), weight, packed, random(200), random(333), 1e-5, "silu", random(rows, 100)]
    if name == "sample":
        filters = (torch.rand(rows) + 0.5, torch.randint(50, (rows,)), torch.rand(rows) / 2 + 0.5)
        return [random(rows, 7000), *filters, *torch.randint(1000, (2, rows))]
    if name == "dense_attention":  # It takes float32 alone.
        return [torch.randn(2, 3, rows, 40), *torch.randn(2, 2, 3, 70, 40), torch.randn(2, 1, rows, 70), 0.2]
    split = seed % (rows - 1) + 1
    sequences = (torch.arange(rows) >= split).long()
    return [
        *random(rows, 10, 40).split([6, 2, 2], 1),
        random(2, 8, 2, reference.PAGE, 40),
        torch.arange(rows) + torch.randint(100, (2,))[sequences],
        sequences ^ seed % 2,
        torch.randperm(8).int().view(2, 4),
        torch.tensor([[0, split], [split, rows - split]]),
        *(0.1, 0, 0.0, random(rows, 40), random(rows, 40), random(40), random(40), 1e-5),
    ]


def compute(name, args):
    return getattr(cpu, name)(*args)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.bfloat16) for name in NAMES), ("linear", torch.float16)], ids=str
)
def test_a_bound_call_reads_the_current_contents(name, dtype):
    args, later = arguments(name, 0, dtype), arguments(name, 1, dtype)
    out = compute(name, args)
    call = cpu.BINDERS[name](out, *args)
    call()
    for old, new in zip(args, later, strict=True):
        if torch.is_tensor(old):
            old.copy_(new)
    call()
    assert torch.equal(out, compute(name, later))


@pytest.mark.parametrize("name", NAMES)
def test_a_bound_call_writes_only_its_result(name):
    args = arguments(name, 0)
    want = compute(name, args)
    fenced = want.new_full((3, *want.shape), -7)
    cpu.BINDERS[name](fenced[1], *args)()
    assert torch.equal(fenced[1], want)
    assert (fenced[::2] == -7).all()


def test_a_bound_call_holds_its_tensors_for_as_long_as_it_lives():
    args = arguments("rms_norm", 0)
    storage = weakref.ref(args[0].untyped_storage())
    call = cpu.BINDERS["rms_norm"](torch.empty_like(args[0]), *args)
    del args
    gc.collect()
    assert storage() is not None
    del call
    assert storage() is None


@pytest.mark.parametrize("name", NAMES)
def test_the_number_of_threads_changes_nothing(name, set_threads, monkeypatch):
    set_threads(1)
    want = compute(name, arguments(name, 0))
    set_threads(5)
    assert torch.equal(compute(name, arguments(name, 0)), want)
    monkeypatch.setattr(launch, "_openmp", lambda: None)
    assert torch.equal(compute(name, arguments(name, 0)), want)


@pytest.mark.parametrize("name", NAMES)
def test_bound_calls_run_side_by_side(name):
    def repeat(args):
        want = compute(name, args)
        out = torch.empty_like(want)
        call = cpu.BINDERS[name](out, *args)
        for _ in range(30):
            out.zero_()
            call()
            assert torch.equal(out, want)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(repeat, [arguments(name, seed) for seed in range(3)]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_row_is_projected_alike_in_any_batch(dtype):
    args = arguments("linear", 0, dtype, rows=23)
    together = cpu.linear(*args)
    for rows in range(1, 10):
        assert torch.equal(cpu.linear(args[0][-rows:], *args[1:-1], args[-1][-rows:]), together[-rows:])


@pytest.mark.parametrize(("rows", "inputs"), [(60, 5001), (3, 120_000)])
def test_rows_that_outgrow_one_block(rows, inputs):
    torch.manual_seed(0)
    x, weight = torch.randint(-3, 4, (rows, inputs)).float(), torch.randint(-3, 4, (40, inputs)).float()
    assert torch.equal(cpu.linear(x, weight, cpu.pack(weight, False), None, None, 0, None, None), x @ weight.t())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_short_float_is_read_and_rounded_as_torch_does(dtype):
    def convert(values, to):
        out = torch.empty(len(values), dtype=to)
        cpu.BINDERS["rms_norm"](out, torch.ones(len(values)), values, 0.0)()
        torch.testing.assert_close(out, values.to(to), rtol=0, atol=0, equal_nan=True)

    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    convert(every, torch.float32)
    ties = every[:-1].float() / 2 + every[1:].float() / 2
    convert(torch.cat((every.float(), ties, ties * 1.0001, ties * 0.9999, ties * 3)), dtype)


@pytest.mark.parametrize("name", ["rms_norm", "linear", "attention"])
def test_float64(name):
    want = getattr(reference, name)(*arguments(name, 0, torch.float64))
    torch.testing.assert_close(compute(name, arguments(name, 0, torch.float64)), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "index", "spoil", "message"),
    [
        ("rms_norm", 0, lambda x: x.t().contiguous().t(), "`x` as a contiguous CPU tensor"),
        ("linear", 2, lambda packed: packed[:-1], "does not map 333 inputs to 100 outputs"),
        ("linear", 7, lambda residual: residual[:1], "`residual` has shape"),
        ("attention", 3, lambda cache: cache[:, :, :1], "does not fit"),
        ("sample", 4, lambda seeds: seeds[:1], "one of each setting a row"),
    ],
)
def test_arguments_that_would_be_misread_are_refused(name, index, spoil, message):
    args = arguments(name, 0)
    args[index] = spoil(args[index])
    with pytest.raises(ValueError, match=message):
        compute(name, args)


def python(*args, **variables):
    env = os.environ | {"PYTHONPATH": str(ROOT / "workers"), "OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run([sys.executable, *args], cwd=ROOT, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"], ids=["baseline", "avx2"])
def test_the_contract_holds_on_a_plainer_processor(features):
    if features and not (platform.machine() == "x86_64" and {"avx2", "fma"} <= target.FEATURES):
        pytest.skip("needs AVX2")
    tests = ("tests/kernels/test_contract.py", "-k", "cpu and bfloat16")
    python("-m", "pytest", "-q", *tests, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features)


def test_a_second_process_loads_the_compiled_kernel(tmp_path):
    script = (
        "import torch; from orchestrator_workers.kernels import cpu; torch.set_num_threads(2);"
        "assert cpu.rms_norm(torch.full((300, 300), 2.0), torch.ones(300), 0.0).eq(1).all()"
    )
    first, second = (python("-c", script, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in range(2))
    assert "data saved" in first
    assert "data loaded" in second
    assert "data saved" not in second
