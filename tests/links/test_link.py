import pytest

from scalelab.links.link import Link, break_even_mbit_s, fit_link, over_tcp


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
