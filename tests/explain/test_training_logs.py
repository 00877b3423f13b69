"""Training logs and typed lines: the workers, the batch and the speed are found, or asked for."""

import json

import pytest

import scalelab
from tests.explain.test_explain import NVLINK, found, job
from tests.explain.test_hardware import screen


def bar(rate, total=1000, name="train: ", unit="it/s"):
    return (
        "".join(f"\r{name} {n // 10}%|██  | {n}/{total} [01:00<02:00, {rate:5.2f}{unit}, loss=1]" for n in (40, 80))
        + "\n"
    )


def lightning(processes, rate, total):
    start = f"All distributed processes registered. Starting with {processes} processes\n" * (processes > 1)
    head = f"GPU available: True (cuda), used: True\n{start}LOCAL_RANK: 0 - CUDA_VISIBLE_DEVICES: [0,1,2,3]\n"
    return (
        head + bar(90, 2, "Sanity Checking:") + bar(rate, total, "Epoch 0:") + bar(0.1, 99, "Validation DataLoader 0:")
    )


def trainer(workers, rate, accumulation=2):
    total = 8 * workers * accumulation
    return f"""***** Running training *****
  Instantaneous batch size per device = 8
  Total train batch size (w. parallel, distributed & accumulation) = {total}
  Gradient Accumulation steps = {accumulation}
{bar(rate / total, name="")}{bar(77, 90, name="")}{{'eval_samples_per_second': 900.0, 'epoch': 1.0}}
***** train metrics *****
  train_runtime            = 0:01:42.00
  train_samples_per_second =    {rate}
  train_steps_per_second   =    {rate / total}
"""


def state(samples, steps, indent):
    last = {"train_runtime": 99.0, "train_samples_per_second": samples, "train_steps_per_second": steps}
    history = [{"eval_samples_per_second": 500.0, "step": 5}, last]
    return json.dumps({"log_history": history, "train_batch_size": 16}, indent=indent)


def lines(pattern, *values):
    return "".join(pattern.format(n=10 * n, value=value) + "\n" for n, value in enumerate(values))


IMAGENET = "Epoch: [0][{n:4}/5005]\tTime  0.900 ( {value})\tData  0.001 ( 0.002)\tLoss 7.0e+00 (7.1e+00)"
NANO = "iter {n}: loss 3.1, time {value}ms, mfu 30.0%"
RICH = "Epoch 0/9 ━━━━╸━━━ 100/{} 0:00:10 • 0:01:00 {:.2f}it/s v_num: 0\n"


@pytest.mark.parametrize(
    ("texts", "speedup"),
    [
        (["1 GPU: 100 img/s\n2 GPUs: 190 img/s"], 1.9),
        (["- **single GPU**: 1,200 samples/sec\n- **4x V100**: 3.6k samples/sec"], 3),
        (["1 GPU: 100 img/s per GPU\n4 GPUs: 90 img/s per GPU"], 3.6),
        (["Batch size 32 per GPU.\n1 GPU: 0,5 s/it\n4 GPUs: 1 it/s"], 2),
        (["Batch 32 per GPU.\n1 GPU: 0.50 seconds/iteration\n4 GPUs: 0.80 seconds/iteration"], 2.5),
        (["1 GPU: 0.5 s/it\n4 GPUs: 250 ms/step\nGlobal batch size: 64"], 2),
        (["1 GPU, batch size 32: 0.5 s/it\n4 GPUs, total batch size 128: 1.0 s/it"], 2),
        (["1 GPU: 0.5 s per step, batch 32\n4 GPUs: 1 s per step (per-GPU batch 32)"], 2),
        (["Batch 64 per GPU\n1 GPU: 1 s/it\nBatch 16 per GPU\n4 GPUs: 0.5 s/it"], 2),
        (["Tensor parallelism, batch 8 per GPU\n1 GPU: 1 s/it\n4 GPUs: 0.5 s/it"], 2),
        (["gpus=1 batch_size_per_gpu=32 step_time=0.5\ngpus=4 batch_size_per_gpu=32 step_time=1.0"], 2),
        (["Time per epoch:\n1 GPU: 0:30:00\n2 GPUs: 0:20:00"], 1.5),
        (["1 GPU: 1h 20m per epoch\n2 GPUs: 50m per epoch"], 1.6),
        (["Throughput per GPU:\n1 GPU: 400 img/s\n4 GPUs: 300 img/s"], 3),
        (["1 GPU\n800/800 [====] - 32s 40ms/step - loss: 1.1\n4 GPUs\n200/200 [====] - 10s 50ms/step"], 3.2),
        (["8 GPUs: 800 img/s\n2 nodes with 8 GPUs each: 1200 img/s"], 1.5),
        (["1. 1 × RTX 3090: ~800 img/s\n2. 2 nodes x 4 RTX 3090: 1,200 img/s"], 1.5),
        (["1 node: 800 img/s\n2 nodes: 1200 img/s"], 1.5),
        (["Throughput per node\n1 node: 800 img/s\n2 nodes: 700 img/s"], 1.75),
        (
            ["2 GPU\n```\nBatch [20] Speed: 30.00 samples/sec acc=0.4\n```\n1 GPU\n```\nSpeed: 120.0 samples/sec\n```"],
            0.25,
        ),
        (
            [f"num processes: {n}\nbatch size per device: 2\n" + bar(s, unit="s/it") for n, s in ((1, 1), (2, 1.6))],
            1.25,
        ),
        (["".join(f"batch size per device: 2\nworld size: {n}\n" + bar(s) for n, s in ((1, 4), (2, 3)))], 1.5),
        ([lightning(1, 10, 782), lightning(4, 7, 196)], 2.8),
        (
            [
                f"using world size: {n}\nworld_size ..... 1\nsteps: 1 iter time (s): {1024 / s} samples/sec: {s}"
                for n, s in ((8, 8.0), (16, 12.8))
            ],
            1.6,
        ),
        ([f"GPU number: {n}\nglobal_step=9, RunningAvgSamplesPerSec={s}" for n, s in ((2, 50.0), (8, 150.0))], 3),
        (
            [
                f"2026-01-02 03:04:05 | INFO | fairseq_cli.train | training on {n} devices (GPUs/TPUs)\n"
                + lines("epoch 1: {n} / 900 wps={value}, bsz=1{n}", s, s, s)
                for n, s in ((1, 200), (8, 900))
            ],
            4.5,
        ),
        (
            [
                f"world_size: {n}, global batch 64\nstep:900/5100 train_time:{900 * s}ms step_avg:{s}ms"
                for n, s in ((4, 300), (8, 200))
            ],
            1.5,
        ),
        (
            [
                f"accelerate launch --num_processes={n} a.py\n{bar(0.1, name='')}running training\n"
                f"batch size per device: 4\n{bar(s, name='steps:')}"
                for n, s in ((1, 4), (2, 3))
            ],
            1.5,
        ),
        ([lightning(1, 10, 782) + lightning(4, 7, 196)], 2.8),
        (["devices=1\n" + RICH.format(782, 10), "devices=2\n" + RICH.format(391, 8)], 1.6),
        ([trainer(1, 100) + trainer(4, 250)], 2.5),
        ([trainer(1, 100, accumulation=4), trainer(4, 250, accumulation=1)], 2.5),
        ([trainer(n, rate).partition("***** train")[0] for n, rate in ((1, 160), (4, 320))], 2),
        (["1 GPU\n" + state(32, 2, 2), "2 GPUs\n" + state(48, 1.5, None)], 1.5),
        (
            [
                f"$ torchrun --nnodes {n} --nproc_per_node=4 \\\n  a.py --micro-batch-size 8\n"
                + lines(NANO, 9000, s, s)
                for n, s in ((1, 100.0), (2, 125.0))
            ],
            1.6,
        ),
        ([f"{n} GPUs, global batch 256:\n" + lines(IMAGENET, s, s, s) for n, s in ((1, "0.400"), (4, "0.200"))], 2),
    ],
    ids=lambda value: str(value)[:50],
)
def test_the_speed_up_is_found(explain, texts, speedup):
    for file in explain(*texts)["files"]:
        assert (file["kind"], file["facts"]["speedup"]) == ("training-log", pytest.approx(speedup, rel=0.005))


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ("1 GPU: 4 seconds/iteration\n2 GPUs: 2.5 seconds/iteration", [1.6, 3.2]),
        ("1 GPU:\n" + bar(4) + "2 GPUs:\n" + bar(3), [0.75, 1.5]),
        ("1 GPU\n[rank0] step 9 speed: 400 samples/s\n4 GPUs\n[rank0] step 9 speed: 300 samples/s", [0.75, 3]),
        ("1 GPU: 60 s\n2 GPUs: 40 s", [1.5, 3]),
        ("1 GPU, total batch 32: 0.5 s/it\n4 GPUs: 1.0 s/it", [0.5, 2]),
        (
            "".join(
                f"{n} GPUs:\n{{'train_runtime': 20.0, 'train_samples_per_second': {rate}, 'epoch': 0.7}}\n"
                for n, rate in ((1, 20.0), (2, 15.0))
            ),
            [0.75, 1.5],
        ),
    ],
    ids=lambda value: str(value)[:50],
)
def test_without_the_batch_there_are_two_readings_and_a_request(explain, text, readings):
    answer = explain(text)
    [series] = answer["files"][0]["facts"]["series"]
    assert series["speedup"] is None and [each["speedups"][-1] for each in series["readings"]] == pytest.approx(
        readings
    )
    assert "per GPU”" in found(answer)["ambiguous-table"]["remedy"]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("1 GPU: 100 img/s\n2 GPUs (DP): 80 img/s\n2 GPUs (DDP): 190 img/s", {"DP": 0.8, "DDP": 1.9}),
        (
            "Old code:\n1 GPU: 10 img/s\n2 GPUs: 15 img/s\nNew code:\n1 GPU: 10 img/s\n2 GPUs: 18 img/s",
            {"Old code": 1.5, "New code": 1.8},
        ),
        (
            "1 GPU: 20 s/epoch\n8 GPUs (one loop): 40 s/epoch\n8 GPUs (forked): 4 s/epoch",
            {"one loop": 0.5, "forked": 5},
        ),
    ],
)
def test_several_series_in_typed_lines(explain, text, wanted):
    series = explain(text)["files"][0]["facts"]["series"]
    assert {each["name"]: each["speedup"] for each in series} == pytest.approx(wanted)


@pytest.mark.parametrize(
    "texts",
    [
        ["1x A100: 1000 img/s\n4x T4: 900 img/s"],
        ["1 GPU (fp32): 100 img/s\n2 GPUs (fp16): 500 img/s"],
        ["1 GPU: 100 img/s\n2 GPUs: 9000 tokens/s"],
        ["8 GPUs: 800 img/s\n2 nodes: 1200 img/s"],
        ["Throughput per node\n8 GPUs: 800 img/s\n2 nodes x 8 GPUs: 700 img/s"],
        ["1 GPU: 100 img/s\n2 nodes, 8 GPUs: 1200 img/s"],
        ["1 GPU: 2.5 s/it\nmulti-GPU: 5 s/it"],
        ["1 GPU ran at 2.5 s/it for one model and at 3 it/s for another.\n2 GPUs: 5 s/it"],
        ["1 GPU: 1,250 s/it\n2 GPUs: 2 s/it"],
        ["1 GPU: 30 s/epoch\n1 GPU: 50 s/epoch\n2 GPUs: 33 s/epoch\n2 GPUs: 18 s/epoch\n2 GPUs: 60 s/epoch"],
        [f"world size: {n}\nhidden_size ..... {size}\n{bar(4)}" for n, size in ((16, 6144), (32, 7168))],
        [screen(*[("0%", 3)] * n) + bar(n) for n in (2, 4)],
        ["The server has 8 GPUs.\n" + bar(4), "1 GPU\n" + bar(3)],
        [bar(4), bar(3)],
    ],
    ids=lambda value: str(value)[:50],
)
def test_runs_that_cannot_be_compared_give_no_speed_up(explain, texts):
    answer = explain(*texts)
    assert not any(file["facts"].get("series") for file in answer["files"]) and "cannot-tell" in found(answer)


@pytest.mark.parametrize(
    "text",
    [
        "2 GPUs\n" + lines("step {n} loss 1.0 time {value}s", 5, 10),
        "2 GPUs\n" + lines("step {n} loss 1.0 time {value}s", 105, 110, 115, 120),
        "2 GPUs\nEpoch 7 done, elapsed 700s",
        "#SBATCH --gres=gpu:4\n#SBATCH --time=04:00:00",
        "4 GPUs\nalgo throughput: 41848441035.8 bps",
        "torchrun --nproc_per_node 4 bench.py" + "\n" * 20 + "duration: 1.5 s",
        "170500096it [00:02, 61124868.24it/s]",
        "# if not ddp, we are running on a single gpu, and one process is faster",
    ],
)
def test_other_numbers_give_no_run(explain, text):
    assert explain(text, NVLINK)["files"][0]["kind"] in ("unknown", "prose")


def log(line, workers, value):
    return f"world_size={workers}, batch size per GPU: 32\n" + lines(line, value, value, value)


@pytest.mark.parametrize(
    ("line", "values", "speedup"),
    [
        ("step {n} loss 2.1 samples/s {value}", (900, 2700), 3),
        ("step {n} loss 2.1 samples/s {value} it/s 2 tok/s 5", (900, 2700), 3),
        ("step {n} loss 2.1 {value} samples/s 0.5 s/it", (900, 2700), 3),
        ("step {n} data 0.01 s/it, {value} samples/s", (900, 2700), 3),
        ("step: {n} time: 2.5 samples/s/gpu: {value}", (900, 675), 3),
        ("step {n} loss 2 {value} samples/s", (900, "2 700"), 3),
        ("step {n} loss 2.1 {value} samples/s", ("9.00e+02", "2.70e+03"), 3),
        ("step {n} loss 2.1 {value} samples/s", (900, "2.7k"), 3),
        ("step {n} loss 2,1 time {value} s/it", ("0,500", "0,800"), 2.5),
        ("step {n} loss 2.1 time {value} ms/step", (500, "1,250"), 1.6),
        ("step={n} throughput=900 MB/s loss=2 step_time={value}", (0.5, 0.8), 2.5),
        ("step {n} loss 2.1 {value} samples/s per node lr 0.1", (900, 2700), None),
        ("step {n} loss 2.1 {value} samples/s", ("800-900", "2600-2700"), None),
        ("step {n} val loss 2.1 {value} samples/s", (900, 2700), None),
        ('{{"step": {n}, "data_time": 0.4, "time": {value}, "mode": "train"}}', (0.5, 0.8), 2.5),
        ("01/10 09:20:37 - engine - INFO - Epoch(train) [1][{n}/99] eta: 2 days, 3:34:00 time: {value}", (1, 2), 2),
        ("[01/10 09:20:37] d2.utils.events INFO:  eta: 1:00:00  iter: {n}  time: {value}  max_mem: 26M", (1, 2), 2),
        (" iteration {n}/ 500 | consumed samples: 64 | elapsed time per iteration (ms): {value} |", (100, 200), 2),
        ("| epoch 1 | {n}/ 2983 batches | lr 20.00 | ms/batch {value} | loss 7.6 |", (30, 60), 2),
        ("[titan] 2026-01-02 03:04:05,678 - root - INFO - step: {n}  loss: 7  tps: {value}  tflops: 3", (90, 45), 2),
        ("Epoch {n} took {value}s", (90, 30), 3),
    ],
)
def test_a_number_is_a_whole_token_tied_to_its_label(explain, line, values, speedup):
    answer = explain(log(line, 1, values[0]) + log(line, 4, values[1]), NVLINK)
    assert answer["files"][0]["facts"].get("speedup") == (speedup and pytest.approx(speedup))


@pytest.mark.parametrize("part", ["--epochs 1 ", '{"log_history" {', "step 1 ", "a: "])
def test_a_long_line_that_nearly_matches_is_passed_over(explain, part):
    answer = explain(f"1 GPU: 100 img/s\n{part * 300}oops!\n2 GPUs: 150 img/s")
    assert answer["files"][0]["facts"]["speedup"] == 1.5


def test_a_log_that_starts_anew_is_not_the_run_above(explain):
    step = "step {n} loss 2.1 {value} samples/s"
    text = log(step, 1, 100) + log(step, 2, 180) + "And then with all eight:\n" + lines(step, *[700] * 9)
    assert explain(text)["files"][0]["facts"]["speedup"] == 1.8


def test_a_log_whose_commas_may_mark_thousands_is_refused(explain):
    with pytest.raises(scalelab.BadInput, match="line 2, a comma may mark a fraction or thousands"):
        explain(log("step {n} loss 2,1 time {value} s/it", 1, "1,250"))


def test_a_point_that_may_mark_thousands_is_refused(explain):
    with pytest.raises(scalelab.BadInput, match=r"line 2, “1\.800” may be a fraction or thousands"):
        explain("1 GPU: 950 img/s\n2 GPUs: 1.800 img/s")


def test_a_files_name_gives_the_count_and_the_answer_shows_its_lines(tmp_path):
    (tmp_path / "1gpu").mkdir()
    for name, rate in {"1gpu/run.log": 4, "run_4gpus.log": 3}.items():
        (tmp_path / name).write_text("per_device_train_batch_size=8\n" + bar(rate))
    findings = {each.id: each for each in scalelab.explain_files(tmp_path).findings}
    assert findings["step-time-misread"].message.startswith("4 workers are 3.0× faster than 1 worker")
    assert "4 workers, per-GPU batch 8, 333 ms per step" in findings["as-read"].message
    assert ("run_4gpus.log", 1) in {(quote.file, quote.line) for quote in findings["as-read"].quotes}


def test_a_switch_counts_in_a_command_and_not_in_advice(explain):
    timings = "1 GPU: 100 img/s\n2 GPUs: 120 img/s\n"
    assert "no-p2p" in found(explain(timings + "$ NCCL_P2P_DISABLE=1 torchrun a.py"))
    assert "no-p2p" not in found(explain(timings + "Is it worth trying NCCL_P2P_DISABLE=1 for this?"))


def test_a_whole_post(explain):
    table = "| GPUs | img/s |\n|---|---|\n| 1 | 100 |\n| 2 | 80 |"
    post = f"Two GPUs are slower than one. Why is that?\n\n{table}\n\nThe links:\n```\n{NVLINK}```\n```\n{job()}```"
    answer = explain(post)
    [file] = answer["files"]
    assert [each["kind"] for each in file["parts"]] == ["nccl-log", "topology", "timings", "question"]
    assert file["facts"]["speedup"] == 0.8 and {"socket-on-one-host", "slower-with-more"} <= set(found(answer))
