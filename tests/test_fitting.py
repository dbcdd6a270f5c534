"""The choice of buckets, on made-up timings."""

import random

import pytest

from orchestrator.fitting import TOO_LARGE, UNSAFE_TO_PAD, fit
from orchestrator.tasks.batching import CPU, GPU, Batcher, bucket_rows
from orchestrator_workers.protocol.votes import Findings


def buckets(sizes, row_s=0.0, pads=True, splits=True):
    found = {"segments": 1, "paddable": frozenset(["batch"] * pads), "rows": ("batch", (0,)) if splits else None}
    return {(("batch", size),): Findings(replay_s=1e-5 + row_s * size, **found) for size in sizes}


def pieces(rows, held):
    return [(dict(shape)["batch"], taken) for shape, taken in fit({"batch": rows}, held).pieces]


def test_a_cheap_call_pads_to_the_nearest_bucket():
    assert pieces(9, buckets([1, 8, 64, 512])) == [(64, 0)]


def test_a_call_bound_by_arithmetic_is_split_and_not_padded():
    assert pieces(9, buckets([1, 8, 64], row_s=0.01)) == [(8, 8), (1, 1)]
    assert pieces(64, buckets([1, 8, 64], row_s=0.01)) == [(64, 0)]


def test_where_it_cannot_be_split_it_wants_a_graph_of_its_own():
    assert fit({"batch": 9}, buckets([64], row_s=0.01)).wasteful
    assert fit({"batch": 9}, buckets([1, 64], row_s=0.01, splits=False)).wasteful
    assert not fit({"batch": 9}, buckets([64])).wasteful
    assert not fit({"batch": 60}, buckets([64], row_s=0.01)).wasteful


def test_misses_say_why():
    assert fit({"batch": 9}, buckets([8], splits=False)).miss == TOO_LARGE
    assert fit({"batch": 5}, buckets([8], pads=False, splits=False)).miss == UNSAFE_TO_PAD


@pytest.mark.parametrize("pads", [True, False])
def test_pieces_add_up_and_fit(pads):
    for rows in range(33, 200):
        made = pieces(rows, buckets([1, 8, 32], row_s=1e-4, pads=pads))
        assert sum(taken for _, taken in made) == rows
        assert all(0 < taken <= size if pads else taken == size for size, taken in made)


@pytest.mark.parametrize("sizes", [CPU, GPU])
@pytest.mark.parametrize("limit", [5, 16, 100, 512])
def test_an_encoders_batches_hold_every_text_once_with_little_padding(sizes, limit):
    chance, rows = random.Random(0), bucket_rows(limit, sizes)
    lengths, batcher = [chance.randint(1, limit) for _ in range(5000)], Batcher(rows, sizes)
    batches = [*filter(None, map(batcher.add, range(5000), lengths)), *batcher.rest()]
    assert sorted(item for batch in batches for item in batch.items) == list(range(5000))
    for size, length, items in batches:
        assert size in rows[length] and len(items) <= size and all(lengths[item] <= length for item in items)
    assert sum(size * length for size, length, _ in batches) < 1.4 * sum(max(n, min(16, limit)) for n in lengths)
