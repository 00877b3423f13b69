"""What the harness makes of the ranks' reports. No process is started."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from scalelab.harness import batches, steps
from scalelab.harness.launch import Launch
from scalelab.harness.messages import Batch, BlockReport, LoaderInfo, Request, Watched
from scalelab.harness.node import NodeInfo

WATCHED = Watched(0, [], [], [], None, "", False, 0, 1, [])
LOADER = LoaderInfo([], [], True, False, 0, False, 4, 400, None, None, False, 0)


@pytest.mark.parametrize(
    ("cpus", "quota", "each"), [([[0, 1], [2, 3]], None, 2), ([[0, 1], [0, 1]], None, 1), ([[0, 1], [2, 3]], 2, 1)]
)
def test_ranks_that_are_bound_to_cores_have_those_to_themselves(cpus, quota, each):
    launch = Launch(SimpleNamespace(nodes=[NodeInfo(0, 8, quota, 0, {}, "0")]), None, Request())
    launch.ranks = [SimpleNamespace(node=0, cpus=own) for own in cpus]
    assert launch.cores_per_rank == each


@pytest.mark.parametrize("period", [7, 10, 16])
def test_a_block_holds_whole_periods_of_a_stall(period):
    rng = random.Random(period)
    steady = [rng.uniform(0.045, 0.055) for _ in range(3 * period)]
    assert steps.block_length([time + 0.3 if at % period == 2 else time for at, time in enumerate(steady)], 4) == period
    assert steps.block_length(steady, 4) == 4


def test_of_a_collective_the_wait_stays_and_the_exchange_goes():
    early = steps.split(BlockReport([("compute", 1), ("collective", 5), ("backward-end", 1)]), 1)
    late = steps.split(BlockReport([("compute", 4), ("collective", 2), ("backward-end", 1)]), 1)
    assert (steps.joint_s([early, late], [0]), steps.own_s(early, [0]), steps.own_s(late, [0])) == (5, 2, 5)


def rank(indices, contents, length, model_rows=4):
    loaded = [Batch(done, [4], contents[4 * done : 4 * done + 4]) for done in range(4)]
    drawn = [indices[at : at + 4] for at in range(0, 16, 4)]
    inputs = [
        Batch(done, [model_rows, 9], [each + indices[0] + model_rows for each in seen]) for done, _, seen, _ in loaded
    ]
    return WATCHED._replace(
        inputs=inputs, loader=LOADER._replace(batches=loaded, indices=drawn, length=length, drawn=4 * length)
    )


A, B = list(range(16)), list(range(100, 116))


@pytest.mark.parametrize(
    ("ranks", "datasets", "kind"),
    [
        ([rank(A, A, 100), rank(A, A, 100)], None, "samples"),
        ([rank(A, A, 50), rank(B, B, 50)], None, ""),
        ([rank(A, A, 50), rank(B, A, 50)], None, ""),  # a sampler, over samples made up from one seed
        ([rank(A, A, 100), rank(A, B, 100)], [[1, 2], [1, 2]], "samples"),  # each rank augments differently
        ([rank(A, A, 100), rank(B, B, 100)], [[1, 2], [1, 2]], "epochs"),
        ([rank(A, A, 100), rank(A, B, 100)], [[1, 2], [3, 4]], ""),  # each rank has a data set of its own
        ([rank(A, A, 100), rank(A, B, 100)], [[1, 1], [1, 1]], ""),  # samples are noise, whatever the index
        ([rank(A, A, 100, 2), rank(B, A, 100, 2)], None, ""),  # each rank takes its half of the batch
    ],
)
def test_whether_ranks_repeat_each_other(ranks, datasets, kind):
    assert batches.repetition(ranks, 1, lambda: [(each, []) for each in datasets]) == kind


def test_subsets_repeat_each_other_if_they_overlap():
    ranks = [rank(A, A, 100), rank(B, B, 100)]
    assert batches.repetition(ranks, 1, lambda: [([1, 2], [0, 1, 2, 4]), ([1, 2], [0, 2, 3, 4])]) == "epochs"
    assert batches.repetition(ranks, 1, lambda: [([1, 2], [0, 2, 4, 6]), ([1, 2], [1, 3, 5, 7])]) == ""


def test_batches_that_a_rank_hands_out_or_skips_are_not_its_own():
    ranks = [rank(A, A, 100), rank(B, A, 100)]
    for each in ranks:
        each.loader.batches.extend(each.loader.batches)
    assert (batches.global_batch(ranks, 1), batches.repetition(ranks, 1, None)) == (8, "")
    ranks[1] = ranks[1]._replace(loader=None)
    assert batches.global_batch(ranks, 1) == 8


def test_a_batch_along_the_second_axis():
    def launch(shape):
        return WATCHED._replace(inputs=[Batch(0, shape, []), Batch(1, shape, [])])

    assert batches.time_major([launch([32, 64]), launch([32, 16])]) == [2, 0.5]
    assert batches.time_major([launch([64, 8]), launch([32, 8])]) == [1, 1]


def test_ranks_train_apart_if_their_weights_move_differently():
    def apart(*moves):
        return batches.train_apart([WATCHED._replace(weight_moves=own) for own in moves])

    assert apart([1, 2, 3, 4], [1, 3, 5, 7]) and not apart([1, 2, 3, 4], [1, 2, 3, 4])
    assert not apart([1, 2, 3, 4], [1, 2, 5, 7]) and not apart([0, 0], [0, 0])  # a split model; a learning rate of 0


def test_separate_draws_are_told_from_one_stream_in_another_order():
    def moments(rows):
        return {"0": (len(rows), rows.mean(0), rows.var(0))}

    ours, theirs, noise = np.random.default_rng(0).normal(size=(3, 500, 64))
    assert batches.streams_differ(moments(ours), moments(theirs))
    assert not batches.streams_differ(moments(ours), moments(ours[::-1] + 0.3 * noise))
