"""The scheduler of rounds, without a process."""

from itertools import islice

from scalelab.timing.schedule import in_rounds


def test_each_round_holds_everything_once_in_a_new_order_with_groups_together():
    orders = []
    assert list(islice(in_rounds(["ab", "c", "def"], lambda order, _: orders.append("".join(order))), 200))[-1] == 200
    assert {"".join(sorted(order)) for order in orders} == {"abcdef"} and len(set(orders)) > 30
    assert all("ab" in order or "ba" in order for order in orders)


def test_a_spoilt_round_is_repeated_under_its_number():
    numbers = []

    def is_spoilt(_, number):
        numbers.append(number)
        return len(numbers) in (2, 3)

    assert list(islice(in_rounds(["a"], is_spoilt), 3)) == [1, 2, 3] and numbers == [0, 1, 1, 1, 2]


def test_the_groups_may_change_between_rounds():
    groups = [["a"]]
    seen = []
    rounds = in_rounds(groups, lambda order, _: seen.append(sorted(order)))
    next(rounds)
    groups.append(["b"])
    next(rounds)
    assert seen == [["a"], ["a", "b"]]
