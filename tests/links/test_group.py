"""Each collective fills its output as if all four ranks held this one's data."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from scalelab.links.group import RehearsedGroup


@pytest.fixture
def group():
    made = RehearsedGroup(0, 4)
    made.carried = []
    made.carry = lambda kind, size, _: nullcontext(made.carried.append((kind, size)))
    return made


@pytest.mark.parametrize(("operation", "expected"), [("SUM", 12), ("AVG", 3), ("MAX", 3), ("PRODUCT", 81)])
def test_an_all_reduce(group, operation, expected):
    options = dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, operation)
    tensor = torch.tensor([3.0], requires_grad=True)
    group.allreduce([tensor], options)
    assert (tensor.item(), group.carried) == (expected, [("all_reduce", 4)])


def test_a_sum_that_is_multiplied_first(group):
    options = dist.AllreduceOptions()
    options.reduceOp = dist._make_nccl_premul_sum(0.5)
    tensor = torch.tensor([3.0])
    group.allreduce([tensor], options)
    assert tensor.item() == 6


def test_an_all_gather_in_place_as_fsdp_does_it(group):
    whole = torch.tensor([1.0, 2.0] + [torch.nan] * 6)
    group.all_gather_single(whole, whole[:2])
    assert (whole.tolist(), group.carried) == ([1, 2] * 4, [("all_gather", 32)])


def test_a_reduce_scatter(group):
    own = torch.full([2], torch.nan)
    group.reduce_scatter_single(own, torch.arange(1.0, 9))
    assert (own.tolist(), group.carried) == ([4, 8], [("reduce_scatter", 32)])


@pytest.mark.parametrize(
    ("splits", "expected"), [([], [0, 1] * 4), ([3, 1, 2, 2], [0, 1, 2] * 4), ([3, 5, 0, 0], [0, 1])]
)
def test_an_all_to_all_fills_every_element(group, splits, expected):
    output = torch.full([len(expected)], torch.nan)
    group.all_to_all_single(output, torch.arange(8.0), [], splits)
    assert output.tolist() == expected
