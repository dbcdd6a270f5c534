import pytest

from orchestrator.executors.ray.layout import arrange, bundles, capacity

CPU = {"CPU": 1}


def nodes(*cpus):
    return [{"CPU": count} for count in cpus]


@pytest.mark.parametrize(
    ("free", "totals", "sizes"),
    [
        (nodes(3, 3), nodes(3, 3), [2, 2]),
        (nodes(3, 1), nodes(4, 4), [2, 1, 1]),
        (nodes(1, 1, 1, 1), nodes(8, 8, 8, 8), [1, 1, 1, 1]),
        (nodes(3), nodes(3), [2, 2]),
        (nodes(1), nodes(1), [1, 1, 1, 1]),
    ],
)
def test_a_replica_is_one_bundle_where_a_node_can_hold_it(free, totals, sizes):
    assert bundles(CPU, 2, 2, free, totals) == nodes(*sizes)


@pytest.mark.parametrize(
    ("share", "tp", "gpus"), [(0.5, 2, [1]), (0.5, 4, [2]), (0.1, 3, [0.3]), (0.5, 3, [0.5] * 3), (0.4, 5, [0.4] * 5)]
)
def test_fractions_are_bundled_only_in_amounts_that_cards_can_give(share, tp, gpus):
    room = [{"CPU": 8, "GPU": 8}]
    assert [bundle["GPU"] for bundle in bundles({"CPU": 1, "GPU": share}, tp, 1, room, room)] == gpus


def test_a_fraction_never_spans_two_cards():
    assert capacity({"CPU": 8, "GPU": 2}, {"CPU": 1, "GPU": 0.4}) == 4
    assert capacity({"CPU": 8}, {"CPU": 1, "GPU": 0.4}) == 0


@pytest.mark.parametrize(
    ("reported", "tp", "ranks"), [("abab", 2, "aabb"), ("abaccbca", 2, "aabbccac"), ("abbb", 4, "bbba")]
)
def test_ranks_are_numbered_by_the_nodes_that_they_report(reported, tp, ranks):
    assert "".join(arrange(reported, str, tp)) == ranks
