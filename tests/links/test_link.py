import pytest

from scalelab.links.fit import fit_link
from scalelab.links.link import FREE, Fabric, Group, Link, break_even_mbit_s, over_tcp
from scalelab.links.named import read_link
from scalelab.links.presets import PRESETS


def test_an_all_reduce_costs_a_latency_for_each_doubling_and_its_bus_bytes():
    link = Link(gbytes_s=1, latency_s=0.01)
    assert [link.all_reduce_s(1e9, workers) for workers in (1, 2, 4)] == pytest.approx([0, 1.01, 1.52])


def test_tcp_loses_its_headers():
    assert over_tcp(1514 * 8 / 1000).all_reduce_s(1448e3) == pytest.approx(1)


def test_the_break_even_spends_what_a_second_worker_saves():
    assert 4 * over_tcp(break_even_mbit_s(0.3, 4, 1e7)).all_reduce_s(1e7) == pytest.approx(0.3)


def test_latency_and_bandwidth_are_recovered():
    link = fit_link({size: 2e-4 + size / 5e9 for size in (1e3, 1e6, 1e9)})
    assert (link.latency_s, link.gbytes_s) == pytest.approx((2e-4, 5))


def test_times_that_do_not_grow_with_the_size_give_no_link():
    assert fit_link({1e3: 2e-4, 1e6: 1e-4}) is None


@pytest.mark.parametrize(
    ("kind", "factor"), [("all_reduce", 1.5), ("all_gather", 0.75), ("reduce_scatter", 0.75), ("broadcast", 1)]
)
def test_each_kind_has_its_own_bus_bytes(kind, factor):
    assert Fabric(Link(2)).seconds(kind, 2e9, Group(4, 1)) == pytest.approx(factor)
    assert FREE.seconds(kind, 2e9, Group(64, 8)) == 0


def test_only_an_all_reduce_has_a_tree():
    fabric = Fabric(Link(1, latency_s=2), gpus_per_node=64)
    assert [fabric.seconds(kind, 0, Group(64, 1)) for kind in ("all_reduce", "all_gather")] == [12, 63]


def test_a_groups_place_decides_its_link_and_its_share_of_it():
    fabric = Fabric(Link(100), Link(1), gpus_per_node=8)
    within, whole, one_of_each = (
        fabric.seconds("broadcast", 1e9, group) for group in (Group(8, 1), Group(16, 2), Group(2, 2))
    )
    assert (within, whole, one_of_each) == pytest.approx((0.01, 1, 8))
    assert fabric.seconds("broadcast", 1e9, Group(12, 2)) == 1
    assert fabric.seconds("all_to_all", 1e9, Group(16, 2)) == 8 / 2
    assert (fabric.used_by(8, 8).inter, fabric.used_by(8, 1).intra) == (None, None)


@pytest.mark.parametrize(
    ("name", "ranks", "kind", "gbytes_s"),
    [
        ("nvlink-h100", 8, "all_reduce", 470),
        ("nvlink-h100", 8, "all_gather", 345),
        ("nvlink-h100", 4, "all_reduce", 355),
        ("nvlink-a100", 8, "all_reduce", 230),
        ("nvlink-a100", 8, "all_gather", 213),
    ],
)
def test_the_presets_give_the_public_bus_bandwidth_at_1_gib(name, ranks, kind, gbytes_s):
    bus_bytes = 2**30 * (1 - 1 / ranks) * (2 if kind == "all_reduce" else 1)
    seconds = Fabric(PRESETS[name]).seconds(kind, 2**30, Group(ranks, 1))
    assert bus_bytes / seconds / 1e9 == pytest.approx(gbytes_s, rel=0.04)


def test_nccl_tests_output_gives_each_size_its_measured_time(tmp_path):
    times_us = {8: 30, 2**20: 200, 2**26: 2000}
    rows = [
        f"{size} 1 float sum -1 {us} {size / us / 1e3:.2f} {1.5 * size / us / 1e3:.2f}" for size, us in times_us.items()
    ]
    (tmp_path / "tests.txt").write_text("\n".join(["# Rank 3 Pid 1 on a device 3", *rows]))
    link = read_link(tmp_path / "tests.txt", within_node=True)
    across = Fabric(PRESETS["nvlink-h100"], link, gpus_per_node=2)
    assert across.seconds("all_reduce", 2**20, Group(4, 2)) == link.all_reduce_s(2**20, 4)
    assert [1e6 * link.all_reduce_s(size, 4) for size in times_us] == pytest.approx(list(times_us.values()), rel=0.02)
