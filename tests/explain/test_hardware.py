"""What nvidia-smi, the P2P test, the profiler's table and the NCCL watchdog print."""

import pytest

import scalelab
from tests.explain.test_explain import NVLINK, found, job, levels, rank_log

PCIE = NVLINK.replace("NV4", "PHB")


def screen(*gpus, mode="On ", date=""):
    """Of (utilisation, MiB) for each GPU."""
    rule = "+-------------------------------+----------------------+----------------------+\n"
    text = f"{date}\n{rule}| NVIDIA-SMI 535.1     Driver Version: 535.1     CUDA Version: 12.2 |\n"
    text += "| GPU  Name     Persistence-M | Bus-Id   Disp.A | Volatile Uncorr. ECC |\n"
    text += f"| Fan  Temp  Perf  Pwr:Usage/Cap |  Memory-Usage | GPU-Util  Compute M. |\n{rule}"
    for gpu, (pct, used) in enumerate(gpus):
        text += f"|   {gpu}  NVIDIA RTX A5000   {mode} | 00000000:{17 + gpu}:00.0 Off |      N/A |\n"
        text += f"| 77%   60C    P2   90W / 230W |  {used}MiB / 24564MiB |  {pct}   Default |\n{rule}"
    return text + "|  0   N/A  N/A   77      C   python    900MiB |\n"


@pytest.mark.parametrize("dress", [str, lambda text: "\n\n".join(" ".join(line.split()) for line in text.split("\n"))])
@pytest.mark.parametrize("mode", ["On ", "WDDM"])
def test_a_screen_is_a_moment_and_holds_no_timings(explain, dress, mode):
    answer = explain(dress(screen(("0%", 9000), ("100%", 9000), ("0%", 3), ("N/A", 3), mode=mode)))
    [file] = answer["files"]
    assert (file["kind"], file["also"], file["facts"]["gpus"]) == ("gpu-screen", [], 4)
    assert file["facts"]["utilization_pct"] == {"0": 0, "1": 100, "2": 0, "3": None}
    said = [each["message"] for each in answer["findings"]]
    assert said[0].startswith("GPU 0: idle at that moment, with memory in use") and "no sign of memory" in said[1]
    assert "waits in NCCL" in said[2]


def test_two_screens_are_two_and_many_are_a_log(explain):
    [file] = explain(screen(("99%", 9000)) + screen(("0%", 3)))["files"]
    assert [each["facts"]["utilization_pct"] for each in file["parts"]] == [{"0": 99}, {"0": 0}]
    log = "".join(screen((f"{90 + n}%", 9000), date=f"Mon Mar  2 09:10:1{n} 2026") for n in range(5))
    assert explain(log)["files"][0]["facts"]["mean_utilization_pct"] == {"0": 92}


HEAD = "timestamp, index, utilization.gpu [%]"


def rows(pct, seconds=range(9), more=""):
    return [f"2026/03/04 12:00:{second:02}.000, 0, {pct} %{more}" for second in seconds]


def labelled(pattern):
    pairs = zip([HEAD, *rows(90)], [HEAD, *rows(0)], strict=True)
    return [pattern.format(n) + line for pair in pairs for n, line in enumerate(pair)]


@pytest.mark.parametrize(
    ("lines", "means"),
    [
        (labelled(" {}: "), {"0/0": 90, "1/0": 0}),
        (labelled("gpu-0{}: "), {"gpu-00/0": 90, "gpu-01/0": 0}),
        (labelled("[1,{}]<stdout>:"), {"0/0": 90, "1/0": 0}),
        ([f"{HEAD}, hostname", *rows(90, more=", a"), *rows(0, more=", b")], {"a/0": 90, "b/0": 0}),
        ([f"{HEAD}, uuid", *rows(90, more=", GPU-a"), *rows(0, more=", GPU-b")], None),
        (["==> a.csv <==", HEAD, *rows(90), "", "==> b.csv <==", HEAD, *rows(0)], {"a.csv/0": 90, "b.csv/0": 0}),
        ([HEAD, *rows(90), HEAD, *rows(0)], None),
        ([HEAD, *rows(90), *rows(0)], None),
        (
            [line for pct in (90, 0) for line in ["index, utilization.gpu", *[f"0, {pct} %"] * 9]],
            None,
        ),
        ([line for second in range(9) for line in (HEAD, *rows(90, [second]))], {"0": 90}),
        (["index, utilization.gpu", "0, 90 %"] * 9, {"0": 90}),
        ([line for pct in (90, 0) for line in [HEAD, *[f", 0, {pct} %"] * 9]], None),
        (["index,utilization.gpu [%]", *["0,9E-01"] * 4, "Total,3.6"], {"0": 90}),
        (labelled(""), None),
        (
            ["index, utilization.gpu, fan.speed", "0, 90 %, 5 %", "fan.speed, index, utilization.gpu", "5 %, 0, 90 %"],
            {"0": 90},
        ),
        (["index;utilization.gpu [%]", "0;0,9", "0;1", "0;0,8"], {"0": 90}),
        (["index, utilization.gpu [%]", "0, 1 %", "0, 1 %", "0, 1 %"], {"0": 1}),
        (
            ["# gpu pwr gtemp mtemp sm mem", "# Idx W C C % %", "0 99 70 - 20 7", "1 99 70 - 60 7"] * 4,
            {"0": 20, "1": 60},
        ),
        (["#Time  gpu  pwr  sm", "#HH:MM:SS Idx W %", *(f" 12:00:0{n}  0  99  20" for n in range(5))], {"0": 20}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_machines_are_never_merged_and_every_header_is_obeyed(explain, lines, means):
    [file] = explain("\n".join(lines))["files"]
    assert (file["kind"], file["also"]) == ("gpu-log", [])
    assert file["facts"]["mean_utilization_pct"] == (means and pytest.approx(means))


def test_ones_without_a_per_cent_sign_are_not_taken_for_idle(explain):
    with pytest.raises(scalelab.BadInput, match="never over 1"):
        explain("index,utilization.gpu [%]\n" + "0,1\n" * 9)
    with pytest.raises(scalelab.BadInput, match="never over 1"):
        explain("index,utilization.gpu [%]\n" + "0,0.98 %\n" * 9)


def test_topologies(explain):
    assert "PCIe 4" in found(explain(PCIE))["no-nvlink"]["message"] and "no-nvlink" not in found(explain(NVLINK))
    answer = explain(NVLINK + PCIE + PCIE)
    assert [each["facts"]["links"] for each in answer["files"][0]["parts"]] == [{"NV4": 1}, {"PHB": 1}]
    mixed = [
        f"{n}: {line}" for pair in zip(NVLINK.split("\n"), PCIE.split("\n"), strict=True) for n, line in enumerate(pair)
    ]
    with pytest.raises(scalelab.BadInput, match="another machine's"):
        explain("\n".join(mixed))
    assert levels(explain(job(via="SHM/direct"), NVLINK + PCIE)) == {}


def p2p(without, with_it, access="CAN"):
    def matrix(switch, rate):
        return (
            f"Unidirectional P2P={switch} Bandwidth Matrix (GB/s)\n  D\\D  0  1\n 0 800.00 {rate} \n 1 {rate} 800.00\n"
        )

    peers = f"Device=0 {access} Access Peer Device=1\nDevice=1 {access} Access Peer Device=0\n"
    latency = "P2P=Disabled Latency Matrix (us)\n   GPU  0  1\n  0  1.50 12.00\n  1 12.00 1.50\n"
    return peers + matrix("Disabled", without) + matrix("Enabled", with_it) + latency


def test_the_p2p_test(explain):
    assert "slower with P2P (0.80 GB/s) than without (11 GB/s)" in found(explain(p2p(11.0, 0.8)))["slow-p2p"]["message"]
    assert set(found(explain(p2p(11.0, 48.0)))) == {"link-speed"}
    assert set(found(explain(p2p(11.0, 11.0, "CANNOT")))) == {"no-p2p"}
    assert [each["facts"]["p2p_gb_s"] for each in explain(p2p(11.0, 0.8) + p2p(11.0, 25.0))["files"][0]["parts"]] == [
        0.8,
        25,
    ]


def test_the_profilers_table(explain):
    answer = explain("""
    Name    Self CPU %   Self CPU   CPU total %   CPU total  CPU time avg   Self CUDA   Self CUDA %  # of Calls
    ------  ------
    enumerate(DataLoader)#_MultiProcessing...  1.00%  10.0ms  41.00%  410.0ms  41.0ms  0.000us  0.00%  10
    ncclDevKernel_AllReduce_Sum(ncclDev...  0.00%  0.000us  0.00%  0.000us  0.000us  90.0ms  30.00%  10
    nccl:all_reduce  0.00%  0.000us  0.00%  0.000us  0.000us  90.0ms  30.00%  10
    Self CPU time total: 1.000s""")
    [file] = answer["files"]
    assert (file["facts"]["loader_pct"], file["facts"]["communication_pct"], file["also"]) == (41, 30, [])
    assert levels(answer) == {"input-bound": "problem", "much-communication": "warning"}


def timeout(rank, work="SeqNum=70, OpType=ALLREDUCE, NumelIn=512, NumelOut=512"):
    said = f"Watchdog caught collective operation timeout: WorkNCCL({work}, Timeout(ms)=1800000) ran for 1800001 ms"
    return f"[E ProcessGroupNCCL.cpp:828] [Rank {rank}] {said}\n"


@pytest.mark.parametrize(
    ("logs", "said"),
    [
        ([timeout(1) + timeout(3)], "after 1,800 s: ALLREDUCE of 512 elements, number 70, on ranks 1, 3."),
        ([timeout(1), timeout(3)], "on ranks 1, 3."),
        ([timeout(0, "OpType=BROADCAST")], "BROADCAST on rank 0."),
        ([timeout(0) + timeout(1, "SeqNum=70, OpType=_ALLGATHER_BASE")], "wait in different collectives"),
        ([job(via="P2P/IPC") + timeout(0)], "no timeout of rank 1, so look there first"),
        ([job(via="P2P/IPC") + timeout(0, "SeqNum=1, OpType=ALLGATHER")], "very first of its group, over P2P"),
    ],
)
def test_the_watchdogs_timeout(explain, logs, said):
    [finding] = explain(*logs)["findings"]
    assert finding["id"] == "collective-timeout" and said in finding["message"]


def test_a_missing_infiniband_device_matters_only_where_it_would_be_used(explain):
    lacks, asked = "NET/IB : No device found.", "NCCL_IB_HCA set to mlx5"
    assert levels(explain(rank_log(0, "a", "10.0.0.1", via="", more=[asked, lacks]))) == {"no-infiniband": "problem"}
    assert "no-infiniband" in found(explain(f"a:1:1 [0] NCCL INFO {lacks}"))
    assert "no-infiniband" not in found(explain(job(via="P2P/IPC", more=[asked, lacks])))
