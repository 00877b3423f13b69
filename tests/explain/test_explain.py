"""`explain` on small files written for it."""

import gzip
import json
import random
import subprocess
import sys

import pytest

import scalelab
from scalelab.explain import files


def found(answer):
    return {finding["id"]: finding for finding in answer["findings"]}


def levels(answer):
    return {finding["id"]: finding["severity"] for finding in answer["findings"] if finding["severity"] != "info"}


def rank_log(rank, host, address, via="NET/Socket/0", version="2.21.5", more=()):
    direction = ["[send] ", "[receive] "][rank] if "NET" in via else ""
    lines = [
        f"Bootstrap : Using eth0:{address}<0>",
        f"NCCL version {version}+cuda12.4",
        "Using network Socket",
        f"comm 0x1 rank {rank} nranks 2 cudaDev {rank} nvmlDev {rank} busId {rank}f000 commId 0xab - Init COMPLETE",
        "Channel 00/02 : 0 1",
        *([f"Channel 00/0 : 0[0] -> 1[1] {direction}via {via}"] if via else []),
        *more,
    ]
    return "".join(f"{host}:{70 + rank}:99 [{rank}] NCCL INFO {line}\n" for line in lines)


def job(hosts=("a", "a"), addresses=("10.0.0.1", "10.0.0.1"), **options):
    return "".join(rank_log(rank, hosts[rank], addresses[rank], **options) for rank in (0, 1))


APART = {"hosts": ("a", "b"), "addresses": ("10.0.0.1", "10.0.0.2")}
NVLINK = "\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tNV4\t0-7\nGPU1\tNV4\t X \t0-7\n"


@pytest.mark.parametrize(
    ("log", "raised"),
    [
        (job(via="P2P/CUMEM"), {}),
        (job(via="SHM/direct"), {}),
        (job(via=""), {}),
        (job(via="NET/IB/0/GDRDMA", **APART), {}),
        (job(via="NET/IB/0", **APART), {}),
        (job(), {"socket-on-one-host": "problem"}),
        (job(hosts=("a", "b")), {"socket-on-one-host": "problem"}),
        (job(**APART), {"socket-between-hosts": "warning"}),
        (job(addresses=APART["addresses"]), {"socket-between-hosts": "warning"}),
        (rank_log(0, "a", "10.0.0.1"), {"socket-between-hosts": "warning"}),
        (rank_log(0, "a", "127.0.0.1"), {"socket-on-one-host": "problem"}),
        (job(via="SHM/direct", more=["NCCL_P2P_DISABLE set by environment to 1"]), {"no-p2p": "warning"}),
        (job(via="SHM/direct", more=["NCCL_P2P_DISABLE set by environment to 0"]), {}),
        (job(via="NET/IB/0", more=["GPU Direct RDMA Disabled for HCA 0"], **APART), {"no-gpudirect": "problem"}),
        (job(via="P2P/IPC", more=["GPU Direct RDMA Disabled for HCA 0"]), {}),
        (job(via="P2P/IPC").replace("1f000", "0f000"), {"ranks-share-gpu": "warning"}),
        ("x.cc:1 NCCL WARN Multiple Ranks are using the same GPU/Partition\n", {"ranks-share-gpu": "problem"}),
        ("NCCL WARN Error: failed to extend /dev/shm/nccl-a to 96 bytes\n", {"shm-too-small": "problem"}),
        (
            "NCCL WARN failed to extend /dev/shm/nccl-a to 96 bytes, error: No space left on device (28)\n",
            {"shm-too-small": "problem"},
        ),
        (
            "NCCL WARN failed to extend /dev/shm/nccl-a to 96 bytes, error: Interrupted (4)\n",
            {"nccl-warning": "warning"},
        ),
        ("NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a\n", {"shm-error": "problem"}),
    ],
)
def test_what_a_log_raises(explain, log, raised):
    assert levels(explain(log)) == raised


def test_a_log_without_connections_cannot_tell(explain):
    answer = explain(job(via=""))
    assert answer["files"][0]["facts"]["transports"] == []
    assert "NCCL_DEBUG=INFO" in found(answer)["cannot-tell"]["remedy"]


def test_the_fix_suits_the_version_and_the_finding_quotes_its_line(explain):
    old, new = (found(explain(job(version=each)))["socket-on-one-host"] for each in ("2.4.8", "2.21.5"))
    assert "upgrade" in old["remedy"] and "--ipc=host" not in old["remedy"] and "--ipc=host" in new["remedy"]
    quote = new["quotes"][0]
    assert job().splitlines()[quote["line"] - 1].endswith(quote["text"]) and "via NET/Socket" in new["message"]


def test_files_are_read_together(explain):
    [finding] = explain(rank_log(0, "a", "10.0.0.1"), rank_log(1, "b", "10.0.0.1"), NVLINK)["findings"]
    assert finding["id"] == "socket-on-one-host" and "NVLink" in finding["message"]
    assert {quote["file"] for quote in finding["quotes"]} == {"file0", "file2"}
    assert levels(explain(job(via="SHM/direct"), NVLINK)) == {"no-p2p": "problem"}
    assert levels(explain(job(**APART), NVLINK)) == {"socket-between-hosts": "problem"}


def test_an_error_beside_a_topology_is_kept(explain):
    assert "ranks-share-gpu" in levels(
        explain(f"{NVLINK}ncclInvalidUsage:\nDuplicate GPU detected : rank 0 and rank 1")
    )


def test_the_hosts_view_of_a_gpu_job_cannot_tell(explain):
    only_host = trace([("cpu_op", "aten::item", 0, 100)]).replace('"rank"', '"backend": "nccl", "rank"')
    assert set(found(explain(only_host))) == {"cannot-tell"}
    no_backend = trace([("cpu_op", "aten::item", 0, 100), ("user_annotation", "nccl:all_reduce", 100, 5)])
    assert set(found(explain(no_backend))) == {"cannot-tell"}


def test_a_run_before_a_fix_and_one_after_stay_apart(explain):
    assert set(found(explain(job(), job(via="P2P/IPC")))) == {"socket-on-one-host", "fast-transport"}


def test_the_best_gpus_avoid_the_slow_pairs(explain):
    rows = ["X SYS PIX SYS", "SYS X SYS NV2", "PIX SYS X SYS", "SYS NV2 SYS X"]
    answer = explain("GPU0 GPU1 GPU2 GPU3\n" + "".join(f"GPU{at} {row} 0-7\n" for at, row in enumerate(rows)))
    assert answer["files"][0]["facts"]["links"] == {"SYS": 4, "PIX": 1, "NV2": 1}
    assert "1,3 for 2" in found(answer)["slow-pairs"]["remedy"] and "0–1, 0–3" in found(answer)["slow-pairs"]["message"]


def gpu_log(*gpus):
    rows = [f"{gpu}, {pct} %" for readings in zip(*gpus, strict=True) for gpu, pct in enumerate(readings)]
    return "\n".join(["index, utilization.gpu [%]", *rows])


def test_idle_and_swinging_gpus(explain):
    answer = explain(gpu_log([0] * 10 + [95] * 30, [0] * 40, [40, 40, 0, 0] * 10))
    assert answer["files"][0]["facts"]["mean_utilization_pct"] == {"0": 71.25, "1": 0, "2": 20}
    names = {name: finding["message"].partition(":")[0] for name, finding in found(answer).items()}
    assert names == {"idle-gpu": "GPU 1", "utilization-swings": "GPU 2", "busy-gpu": "GPU 0"}


def test_a_short_job_in_a_long_log_is_not_idle_and_unequal_gpus_get_a_range(explain):
    assert set(found(explain(gpu_log([0] * 1000 + [99] * 50)))) == {"busy-gpu"}
    assert set(found(explain(gpu_log([0] * 1000 + [99] * 3)))) == {"idle-gpu"}
    assert "12% to 55%" in found(explain(gpu_log([55] * 30, [12] * 30)))["low-utilization"]["message"]


def test_a_stated_speed_up_may_count_from_a_missing_row(explain):
    assert set(found(explain("gpus,img/s,speedup\n2,190,1.9\n4,370,3.7\n8,720,7.2"))) == {"scales-well"}


def test_num_workers_may_be_a_loaders(explain):
    assert "loader workers" in explain("num_workers,img/s\n1,100\n8,200")["findings"][0]["message"]


def test_gpus_that_a_log_does_not_tell_apart_are_not_guessed(explain):
    quick = "timestamp, utilization.gpu [%]\n" + "".join(f"03:04:05.{20 * n:03}, 90 %\n" for n in range(40))
    for log in ("utilization.gpu [%], memory.used [MiB]\n90 %, 1 MiB\n0 %, 1 MiB\n", "50, 90 %\n40, 0 %\n", quick):
        answer = explain(log)
        assert answer["files"][0]["facts"]["gpus"] is None and set(found(answer)) == {"cannot-tell"}


def trace(events, rank=0, world=1):
    keys = "cat", "name", "ts", "dur"
    listed = [dict(zip(keys, event, strict=True)) | {"ph": "X", "args": {"stream": 7}} for event in events]
    return json.dumps({"distributedInfo": {"rank": rank, "world_size": world}, "traceEvents": listed})


def test_a_trace_adds_up_without_its_last_step(explain):
    events = [("user_annotation", "ProfilerStep#1", 0, 100), ("user_annotation", "ProfilerStep#2", 100, 100)]
    events += [("user_annotation", "enumerate(DataLoader)#_X.__next__", 0, 40), ("gpu_memcpy", "Memcpy HtoD", 0, 10)]
    events += [("kernel", "gemm", 40, 30), ("kernel", "ncclDevKernel_AllReduce", 60, 40), ("kernel", "gemm", 110, 80)]
    answer = explain(gzip.compress(trace(events).encode()))
    wanted = {
        "idle_pct": 30,
        "compute_pct": 30,
        "overlap_pct": 25,
        "exposed_communication_pct": 30,
        "loader_wait_pct": 30,
    }
    assert {name: answer["files"][0]["facts"][name] for name in wanted} == pytest.approx(wanted)
    assert {"input-bound", "exposed-communication"} <= set(found(answer))


def test_the_late_rank_of_cpu_traces_is_the_one_that_waits_least(explain):
    def rank(number, computing):
        events = [("user_annotation", "ProfilerStep#1", 0, 100), ("cpu_op", "aten::mm", 0, computing)]
        return trace([*events, ("user_annotation", "gloo:all_reduce", computing, 100 - computing)], number, 3)

    answer = explain(rank(0, 50), rank(1, 95), rank(2, 52))
    assert found(answer)["late-rank"]["message"].startswith("Rank 1 ")
    assert [(file["facts"]["idle_pct"], file["facts"]["rank"]) for file in answer["files"]] == [
        (None, n) for n in range(3)
    ]
    assert set(found(explain(rank(0, 90), rank(1, 92), rank(2, 91)))) == {"compute-bound"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("Dear team,\nit is slow.", "It is not an NCCL log"),
        (b"\0\1\2" * 99, "binary"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        (gzip.compress(job().encode())[:-20], "cut short"),
        (gzip.compress(gzip.compress(gzip.compress(b"x"))), "nested layers"),
        (trace([("kernel", "gemm", 0, 1)])[:-9], "damaged or cut short"),
        ('{"traceEvents": [], "x": ' + "[" * 100_000, "nested too deeply"),
        ('{"traceEvents": []}', "no timed operation"),
        ("GPU0 GPU1\nGPU0 X OK\nGPU1 OK X", "topo -m"),
        (NVLINK.rpartition("GPU1")[0], "row of GPU1 is missing"),
        ("gpus,img/s\n1,950\n2,1.800", "line 3.*fraction or thousands"),
        ("gpus,img/s\n1,950\n2,1,800", "Line 3 has 3 cells"),
        ("gpus,img/s\n1,950\n2,-5", "line 3"),
        ("gpus,img/s\n1,950\n2,0", "line 3"),
        ("gpus,img/s\n1,950", "fewer than two worker counts"),
        ("gpus,loss\n1,2\n2,3", "names no step time"),
        ("nodes,gpus,img/s\n1,8,10\n2,8,20", "gpus_per_node or total_gpus"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_and_the_others_are_read(explain, content, message):
    with pytest.raises(scalelab.BadInput, match=f"file0: .*{message}"):
        explain(content)
    answer = explain(content, NVLINK)
    assert [file["kind"] for file in answer["files"]] == ["unknown", "topology"] and "unreadable-file" in found(answer)


def test_limits_are_refused_before_all_is_read(explain, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "RATIO_FROM_BYTES", 2**20)
    with pytest.raises(scalelab.BadInput, match="600 times its size"):
        explain(gzip.compress(b'{"traceEvents": [' + b" " * 2**26)[:-8] + b"never reached")
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(files.MOST_BYTES + 1)
    with pytest.raises(scalelab.BadInput, match="limit of 8 GiB"):
        scalelab.explain_files(tmp_path / "sparse")


@pytest.mark.parametrize("layers", [1, 2])
def test_gzip_past_the_limit_is_refused_by_its_start_and_within_it_is_read(explain, monkeypatch, layers):
    def packed(count):
        noise = random.Random(0)
        data = (job() + "".join(f"noise {noise.getrandbits(64)}\n" for _ in range(count))).encode()
        return gzip.compress(gzip.compress(data, 1), 1) if layers == 2 else gzip.compress(data, 1)

    for name, size in {"MOST_BYTES": 2**23, "RATIO_FROM_BYTES": 2**20, "CHUNK_BYTES": 2**18}.items():
        monkeypatch.setattr(files, name, size)
    with pytest.raises(scalelab.BadInput, match="By its size and its start"):
        explain(packed(360_000))
    assert explain(packed(280_000))["files"][0]["kind"] == "nccl-log"


@pytest.mark.parametrize("given", [None, 3, [], ["a.log", None], [["a.log"]], b"a.log"])
def test_what_is_no_path_is_refused(given):
    with pytest.raises(scalelab.BadInput, match="Give a file, a folder or a list of them"):
        scalelab.explain_files(given)


def test_globs_are_expanded_unless_a_file_has_that_name(tmp_path, monkeypatch):
    def read(*given):
        return [file["path"] for file in scalelab.explain_files(given).as_dict()["files"]]

    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").mkdir()
    for name in ("rank10.log", "rank2.log", "rank[2].log", "old/topo.txt"):
        (tmp_path / name).write_text(NVLINK)
    assert read("rank[0-9]*.log", "rank2.log") == ["rank2.log", "rank10.log"]
    assert read("rank[2].log") == ["rank[2].log"]
    assert read(tmp_path / "**" / "*.txt") == [str(tmp_path / "old" / "topo.txt")]
    with pytest.raises(scalelab.BadInput, match=r"No file matches \*.csv"):
        read("rank2.log", "*.csv")


def test_a_folder_is_read_in_number_order_without_hidden_files(tmp_path, monkeypatch):
    with pytest.raises(scalelab.BadInput, match="The folder holds no files"):
        scalelab.explain_files(tmp_path)
    for name in ("rank10", "rank2", ".hidden", ".git/topo", "sub/topo"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(NVLINK)
    assert [part.name for part in scalelab.explain_files(tmp_path).result.files] == ["rank2", "rank10", "sub/topo"]
    monkeypatch.setattr(files, "MOST_FILES", 2)
    with pytest.raises(scalelab.BadInput, match="more than 2 files"):
        scalelab.explain_files(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_signs_beyond_ascii_are_read_in_each_encoding(explain, encoding):
    table = "Setup;µs per sample\n1× A100;1’800 ± 9\n4× A100;600 ± 3\n"
    assert explain(table.encode(encoding))["files"][0]["facts"]["speedup"] == pytest.approx(3)


def test_a_character_that_is_cut_does_not_change_the_encoding():
    assert files.encoding_of("Epoch 0 ━━━━ 9/9\nEpoch 1 ━━".encode()[:-1]) == "utf_8"


def test_standard_input_without_torch_or_what_is_slow_to_import():
    blocked = dict.fromkeys(["torch", "pandas", "matplotlib", "scipy.optimize", "scipy.stats"])
    code = f"import sys; sys.modules.update({blocked}); from scalelab.cli import main; main()"
    ended = subprocess.run([sys.executable, "-c", code, "explain", "--json"], input=job().encode(), capture_output=True)
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout)["files"][0]["facts"]["transports"] == ["NET/Socket"]


@pytest.mark.slow
def test_text_stays_text_on_the_page_and_in_the_terminal(tmp_path):
    nasty = "<script>$x^$ {{ 7 * 7 }}\x1b]0;title\x07"
    (logs := tmp_path / "logs").mkdir()
    (logs / "<b>.log").write_text(job(via=f"NET/Socket/0 {nasty}"))
    (logs / "times.csv").write_text(f"model,gpus,img/s\na{nasty},1,10\na{nasty},2,20\nb,1,10\nb,2,15")
    (logs / "topo").write_text(NVLINK)
    (logs / "gpus").write_text(gpu_log([90, 0] * 9))
    (logs / "trace").write_text(trace([("kernel", nasty, 0, 5), ("cpu_op", nasty, 0, 9)]))
    explanation = scalelab.explain_files(logs)
    page = explanation.report(tmp_path / "out").read_text("utf-8")
    assert "&lt;script&gt;$x^$ {{ 7 * 7 }}" in page and page.count("<img") == 3
    assert not [text for text in ("<script", "<b>", str(tmp_path)) if text in page] and "\x1b" not in str(explanation)
    assert scalelab.load_answer(tmp_path / "out" / "explanation.json").findings == explanation.findings


def test_a_quoted_warning_keeps_no_token_or_home_folder(explain):
    warning = "a:70:99 [0] init.cc:9 NCCL WARN cannot read /home/pat/run.cfg with HF_TOKEN=s3cr3t-value\n"
    said = json.dumps(explain(job() + warning))
    assert "cannot read" in said and "s3cr3t" not in said and "/home/pat" not in said
