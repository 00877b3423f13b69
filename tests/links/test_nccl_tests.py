"""The tables of nccl-tests."""

from scalelab.links import nccl_tests


def table(collective, busbw):
    return f"""# Collective test starting: {collective}_perf
#  Rank  0 Group  0 Pid  7 on  a device  0 [0x07] NVIDIA A100
#  Rank  1 Group  0 Pid  8 on  b device  0 [0x07] NVIDIA A100
           8          2   float   sum   -1   40.00    0.00    0.00   0
   100000000   25000000   float   sum   -1a:7:9 [0] NCCL INFO AllReduce: 1.25 2.50 3.75
  5000.0   20.00   {busbw}   0
"""


def test_an_all_reduce_comes_first_and_a_cut_row_is_whole():
    first, second = nccl_tests.read(table("broadcast", 20.0) + table("all_reduce", 30.0))
    assert (first.collective, first.ranks, first.hosts, first.latency_us) == ("all_reduce", 2, 2, 40)
    assert (first.largest_bytes, first.busbw_gb_s, second.busbw_gb_s) == (10**8, 30, 20)


def test_other_text_holds_no_table():
    assert nccl_tests.read("gpus,img/s\n1,100") == []
