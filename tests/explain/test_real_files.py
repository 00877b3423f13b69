"""Public files with known values. They are not in the repository: SCALELAB_EVIDENCE names their folder."""

import csv
import json
import os
from collections import defaultdict
from pathlib import Path

import pytest

import scalelab
from scalelab.results import paths

FOLDER = Path(os.environ.get("SCALELAB_EVIDENCE", paths.ROOT.parent / "shared" / "evidence"))
if not (FOLDER / "index.json").exists():
    pytest.skip("the folder of real files is not here; set SCALELAB_EVIDENCE", allow_module_level=True)
CASES = FOLDER.parent / "cases"
INDEX = {entry["file"]: entry["expected"] for entry in json.loads((FOLDER / "index.json").read_bytes())}
CONTRACT = {"P2P": "P2P", "SHM": "SHM", "direct shared": "SHM", "NET/IB": "NET/IB", "NET/Socket": "NET/Socket"}
RAISED = {
    "2.4.8": "socket-on-one-host",
    "2.28.9": "socket-on-one-host",
    "2.27.5": "socket-between-hosts",  # only the post says that the pods are on one machine
    "shm_full": "shm-too-small",
    "shm_error": "shm-error",
    "duplicate": "ranks-share-gpu",
    "gdr": "no-gpudirect",
}


def files(folder):
    return pytest.mark.parametrize("name", [name for name in INDEX if name.startswith(f"{folder}/")])


def read(name, kind):
    answer = scalelab.explain_files(FOLDER / name).as_dict()
    assert answer["files"][0]["kind"] == kind
    return answer["files"][0]["facts"], INDEX[name], [f["id"] for f in answer["findings"] if f["severity"] != "info"]


@files("nccl")
def test_nccl_logs(name):
    facts, wanted, raised = read(name, "nccl-log")
    assert facts["version"] == (wanted["version"] if wanted.get("version_printed_in_file", True) else None)
    assert facts["ranks"] == (wanted["nranks"] if wanted.get("nranks_printed_in_file", True) else None)
    names = {
        next((CONTRACT[key] for key in CONTRACT if each.startswith(key)), "NET/plugin") for each in wanted["transports"]
    }
    assert facts["transports"] == sorted(names) and bool(facts["nvls"]) == wanted.get("nvls", False)
    assert raised[:1] == [finding for key, finding in RAISED.items() if name.startswith(f"nccl/{key}")]
    assert bool(raised) == bool(wanted["wrong"])


def test_rows_that_a_log_cuts_through():
    facts, *_ = read("nccl/2.27.7_direct_pointer_with_nccl_tests.log", "nccl-log")
    assert (facts["rows"], facts["avg_busbw_gb_s"], facts["busbw_gb_s"]) == (11, 178.078, 216.6)


@files("topo")
def test_topologies(name):
    if INDEX[name].get("is_topo_m") is False:
        with pytest.raises(scalelab.BadInput, match="topo -p2p"):
            read(name, "topology")
    else:
        facts, wanted, _ = read(name, "topology")
        assert facts == {"gpus": wanted["gpus"], "links": wanted["gpu_pair_links"], "nics": wanted["nics"]}


@files("nccl-tests")
def test_nccl_tests(name):
    facts, wanted, _ = read(name, "nccl-tests")
    assert (facts["rows"], facts["ranks"], facts["avg_busbw_gb_s"]) == (
        wanted["rows"],
        wanted["nranks"],
        wanted["avg_busbw"],
    )
    assert facts["largest_row"] == wanted["largest_row"] and facts["busbw_gb_s"] == wanted["largest_row"]["busbw"]
    assert wanted["smallest_row"].items() <= facts["smallest_row"].items()


@files("traces")
def test_traces(name):
    facts, wanted, _ = read(name, "trace")
    assert [facts[key] for key in ("rank", "world_size", "backend")] == [
        wanted[key] for key in ("rank", "world_size", "backend")
    ]
    if theirs := wanted.get("hta_0.5.0"):
        assert facts["steps"] == theirs["steps_used"]
        ours = [facts[key] for key in ("idle_pct", "compute_pct", "overlap_pct")]
        assert ours == pytest.approx(
            [theirs[f"{key}_pctg"] for key in ("idle_time", "compute_time", "comp_comm_overlap")], abs=2
        )


def test_verdicts_on_traces():
    def about(folder):
        return {finding.id: finding.message for finding in scalelab.explain_files(FOLDER / "traces" / folder).findings}

    assert "input-bound" in about("kineto_resnet50_1gpu_workers0").keys() - about("kineto_resnet50_1gpu_workers4")
    assert about("param_dlrm_8ranks")["late-rank"].startswith("Rank 7 ") and "late-rank" not in about(
        "hta_128rank_sampled"
    )


@files("smi-csv")
def test_gpu_logs(name):
    facts, wanted, raised = read(name, "gpu-log")
    assert facts["rows"] == wanted["rows"] and ("idle-gpu" in raised) == bool(wanted["header"]) == (facts["gpus"] == 2)


@files("timings")
def test_timings(name):
    facts, wanted, _ = read(name, "timings")
    assert facts["speedup"] == (wanted["speedup"] and pytest.approx(wanted["speedup"], abs=0.005))


def test_a_table_of_several_series():
    facts, wanted, _ = read("scaling/dlperf_v100_ib.csv", "timings")
    assert (facts["rows"], facts["speedup"], len(facts["series"])) == (wanted["rows"], None, 6)


def published():
    found = defaultdict(dict)
    for row in csv.DictReader((FOLDER / "scaling" / "dlperf_v100_ib.csv").read_text().splitlines()):
        found[row["model"], row["variant"], int(row["per_gpu_batch"])][int(row["n_gpus"])] = float(row["samples_per_s"])
    return found


@pytest.mark.parametrize(("job", "rates"), published().items(), ids=str)
def test_the_forecast_of_published_rows(job, rates):
    def forecast(**more):
        given = {"step_s": job[2] / rates[1], "worker_batch": job[2], "grad_mb": 440 if "bert" in job[0] else 102}
        answer = scalelab.forecast_scaling(**given, intra="nvlink-v100", inter="ib-100g", workers=list(rates), **more)
        return {row["workers"]: row for row in answer.as_dict()["forecast"]}

    if not job[1].endswith("=8"):  # those wait for their loaders
        for workers, row in forecast().items():
            assert row["low"] <= rates[workers] * 1.0001 and rates[workers] <= row["high"] * 1.0001
            assert row["samples_per_s"] == pytest.approx(rates[workers], rel=0.1 if workers > 4 else 0.14)
    with_node = {workers: row["samples_per_s"] for workers, row in forecast(node_samples_per_s=rates[8]).items()}
    assert with_node == pytest.approx(rates, rel=0.2)


@pytest.mark.skipif(not CASES.is_dir(), reason="the folder of cases is not here")
@pytest.mark.parametrize(
    ("names", "speedups", "raised"),
    [
        ("two_lines.txt", [None], "ambiguous-table"),
        ("tqdm_?gpu.log", [1.23], "step-time-misread"),
        ("hf_trainer.log", [1.56], "no-p2p"),
        ("trainer_state_*", [1.56], "step-time-misread"),
        ("smi_screen.txt", [], "idle-gpu"),
        ("smi_550_4.txt", [], "busy-gpu"),
        ("smi_dmon.txt", [], "low-utilization"),
        ("p2p_test.txt", [], "slow-p2p"),
        ("key_averages.txt", [], "profile-shares"),
        ("nccl_p2p_hang.log", [], "collective-timeout"),
        ("nccl_no_ib_excerpt.log", [], "no-infiniband"),
        ("topo_fenced.md", [], "no-nvlink"),
        ("topo_two.txt", [], "several-machines"),
        ("srun_label.txt", [], "idle-gpu"),
        ("cols_change.txt", [], "busy-gpu"),
        ("excel_fraction.txt", [], "busy-gpu"),
        ("ideal_first.csv", [1.5], "scales-poorly"),
        ("per_node2.csv", [3.6], "scales-well"),
        ("warm.csv", [3.7], "scales-well"),
        ("wide_models.csv", [3.9, 1.2], "scales-poorly"),
        ("gpu_model2.csv", [1.9, 1.89], "scales-well"),
        ("tp.csv", [3.33], "scales-well"),
        ("md_loader8.md", [13.45], "plateau"),
        ("md_per_gpu_rate_caption.md", [10.49], "scales-poorly"),
    ],
)
def test_the_cases(names, speedups, raised):
    answer = scalelab.explain_files(CASES / "*" / names).as_dict()
    series = answer["files"][0]["facts"].get("series", [])
    assert [each["speedup"] for each in series] == pytest.approx(speedups, abs=0.005)
    assert raised in {finding["id"] for finding in answer["findings"]}


@pytest.mark.parametrize("path", sorted(CASES.glob("prose/*")), ids=lambda path: path.name)
def test_the_cases_in_prose(path):
    answer = scalelab.explain_files(path).as_dict()
    assert answer["files"][0]["facts"].get("speedup") is None and answer["findings"][0]["id"] == "needs-numbers"


@pytest.mark.skipif(not CASES.is_dir(), reason="the folder of cases is not here")
@pytest.mark.parametrize(
    ("name", "finding", "said"),
    [
        ("data_time.log", "input-bound", "80% of a step"),
        ("nccl_tests_cliff.txt", "bandwidth-cliff", "29.5 GB/s at 32 MiB, and at most 5.3 GB/s from 64 MiB on"),
        ("out_of_memory.md", "out-of-memory", "full, and not fragmented"),
        ("lightning_profiler.md", "profile-shares", "62.0 min, of which the profiler's rows cover 293 s"),
    ],
)
def test_the_cases_of_logs(name, finding, said):
    first = scalelab.explain_files(CASES / "logs" / name).findings[0]
    assert first.id == finding and said in first.message


@pytest.mark.skipif(not CASES.is_dir(), reason="the folder of cases is not here")
def test_the_case_with_its_gpus_named_below():
    facts = scalelab.explain_files(CASES / "logs" / "two_gpus_named_below.md").as_dict()["files"][0]["facts"]
    assert facts["workers"] == [2] and (facts["step_s"], facts["tokens_per_s"]) == pytest.approx(
        (33.7, 7800), rel=0.005
    )
