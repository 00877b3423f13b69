"""What trainers write by themselves: data times, timestamps, files of metrics, a profiler's report and CUDA's error."""

import gzip
import random
from datetime import datetime, timedelta
from itertools import accumulate

import pytest
from torch.utils.tensorboard import SummaryWriter

import scalelab
from scalelab import BadInput

START = datetime(2024, 1, 10, 23, 58, 30)  # so that midnight falls into each log


def facts(answer):
    return answer["files"][0]["facts"]


def found(answer):
    return {each["id"]: each for each in answer["findings"]}


def log(line, steps=range(10, 200, 10)):
    return "".join(line.format(i=i) + "\n" for i in steps)


DATA_TIMES = {
    "mmengine": "01/10 09:20:37 - mmengine - INFO - Iter(train) [{i:>4}/9000]  lr: 1e-02  eta: 1:02:03  time: 0.5000  "
    "data_time: 0.3000  memory: 900  loss: 1.2",
    "detectron2": "[01/10 09:20:37 d2.utils.events]:  eta: 1 day, 1:02:03  iter: {i}  total_loss: 2.1    "
    "time: 0.5000  last_time: 0.1000  data_time: 0.3000  last_data_time: 0.0100   lr: 0.001  max_mem: 2000M",
    "timm": "Train: 3 [{i:>4d}/1251 (  4%)]  Loss: 6.93 (6.94)  Time: 0.210s, 1219.05/s  (0.500s,  512.00/s)  "
    "LR: 1.000e-05  Data: 0.002 (0.300)",
    "imagenet": "Epoch: [3][{i:>4}/5005]\tTime  0.210 ( 0.500)\tData  0.000 ( 0.300)\tLoss 6.9e+00 (7.0e+00)\t"
    "Acc@1   0.00 (  0.10)\tAcc@5   0.39 (  0.50)",
    "torchvision": "Epoch: [0]  [{i:>4}/5005]  eta: 0:41:00  lr: 0.1  img/s: 512.0  loss: 6.9 (7.0)  time: 0.5000  "
    "data: 0.3000  max mem: 2900",
    "open_clip": "2024-01-10,09:20:37 | INFO | Train Epoch: 0 [{i}/9000 (1%)] Data (t): 0.300 "
    "Batch (t): 0.500, 512.000/s, 128.000/s/gpu LR: 0.000001 Logit Scale: 14.286 Loss: 5.1 (5.2)",
    "basicsr": "2024-01-10 09:20:37,262 INFO: [net..][epoch:  0, iter:   1,{i:03}, lr:(1.000e-03,)] [eta: 8 days, "
    "22:51:35, time (data): 0.500 (0.300)] l_pix: 3.0e-02",
    "paddle": "[2024/01/10 09:20:37] root INFO: epoch: [5/9], iter: {i}, reader_cost: 0.3 s, batch_cost: 0.5 s",
    "milliseconds": "step {i} loss 2.1 step_time 500 ms data_time 300 ms",
    "one unit": "step={i} loss=2.1 step_time_ms=500 data_time=300",
    "json": '{{"lr": 0.01, "data_time": 0.3, "loss": 1.2, "time": 0.5, "iter": {i}}}',
    "apart": "step {i} loss 2.1 data_time 0.3 step_time 0.2",
}


@pytest.mark.parametrize("name", DATA_TIMES)
def test_data_time_gives_its_share(explain, name):
    answer = explain(log(DATA_TIMES[name]))
    assert facts(answer)["data_share"] == pytest.approx(0.6)
    assert "60% of a step" in found(answer)["input-bound"]["message"]


def test_a_loaders_bursts_count_and_its_start_does_not(explain):
    bursts = "".join(f"step {i} loss 1 time: {0.1 + (i % 8 == 7)} data_time: {i % 8 == 7:.1f}\n" for i in range(2, 162))
    assert facts(explain(bursts))["data_share"] == pytest.approx(1 / 1.8)
    means = "".join(
        f"Epoch: [0][{i}/5005]\tTime  0.3 ({(9 + 0.3 * i) / i:6.3f})\tData  0.0 ({9 / i:6.3f})\tLoss 1 (1)\n"
        for i in (1, 11, 21, 31)
    )
    answer = explain(means)
    assert facts(answer)["data_share"] < 0.01 and facts(answer)["step_s"] == pytest.approx(0.3, rel=0.01)
    line = "Epoch [1][{i}/5005] time: 0.2, data_time: 0.01, loss: 6.5"
    starting = log(line, [100]).replace("0.2", "6.2").replace("0.01", "6.0") + log(line, [200, 300])
    assert facts(explain(starting))["data_share"] == pytest.approx(0.05)


def test_counters_with_thousands_of_samples_and_of_epochs(explain):
    times_s = [50 * i for i in range(1, 30)]
    assert facts(explain(stamped("%T", times_s, lambda i: f"step {100 * i:,} loss 1")))["step_s"] == 0.5
    samples = explain(stamped("%T", times_s, lambda i: f"Train Epoch: 1 [{500 * i}/60000 (1%)] Loss: 1.0"))
    assert facts(samples)["step_s"] is None and "A sample takes 100 ms" in samples["findings"][0]["message"]
    assert facts(explain(log("(epoch: 6, iters: {i}, time: 0.5, data: 0.002) loss: 1")))["step_s"] == 0.5
    assert facts(explain("Epoch 10/10:  90%|███▏| 9/10 [00:59<00:05,  5.95s/it, loss=304]"))["step_s"] is None


def test_a_resumed_run_is_not_set_against_itself(tmp_path):
    for part in (course()[:100], course(0.6)[100:]):
        events(tmp_path / "run", part)
    answer = scalelab.explain_files(tmp_path / "run").as_dict()
    assert len(answer["files"]) == 2 and "two-runs" not in found(answer)


def stamped(form, times_s, step=lambda i: f"step {10 * i}"):
    return "".join(f"{START + timedelta(seconds=at):{form}} {step(i)}\n" for i, at in enumerate(times_s, 1))


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M:%S,%f - INFO -",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y-%m-%dT%H:%M:%S+01:00",
        "[%H:%M:%S]",
        "%m/%d/%Y %I:%M:%S %p",
        "%d.%m.%Y %H:%M:%S",
        "%b %d %H:%M:%S",
        "%a %b %d %H:%M:%S %Y",
        "I%m%d %H:%M:%S.%f 1234 train.py:88]",
        "%s.%f",
    ],
)
def test_timestamps_and_step_numbers_give_a_step_time(explain, form):
    answer = explain(stamped(form, [3.7 * i for i in range(200)]))
    assert facts(answer)["step_s"] == pytest.approx(0.37, rel=0.01) and facts(answer)["stalls"] == 0
    assert answer["findings"][0]["id"] == "step-time"


def test_steps_that_are_shorter_than_the_clocks_seconds(explain):
    text = stamped("%H:%M:%S", [0.13 * i for i in range(190)], lambda i: f"iter {i} loss 1.0")
    assert facts(explain(text))["step_s"] == pytest.approx(0.13, rel=0.05)


def test_ranks_epochs_and_evaluations_in_one_log(explain):
    lines = []
    for epoch in range(3):
        for step in range(10, 60, 10):
            at = START + timedelta(seconds=100 + 500 * epoch + 2 * step)
            lines += [f"[rank{rank}] {at:%F %T}.{rank}1 Epoch {epoch} step {step}/50 loss 1.0" for rank in range(2)]
        lines += [f"{at:%F %T}.{n} Validation step {n} val_loss 1.0" for n in range(10, 90)]
    assert facts(explain("\n".join(lines)))["step_s"] == pytest.approx(2)


def test_stamped_lines_among_the_settings_do_not_part_them(explain):
    settings = ["world_size = {}", "Starting epoch 1", "Gradient Accumulation steps = 1", "batch size per GPU: 8"]
    text = "".join(f"2024-01-10 09:20:37 - INFO - {line}\n" for line in settings) + "step 1 loss 1 time 1 s"
    assert facts(explain(text.format(1), text.format(4)))["speedup"] == 4


def test_a_time_left_is_no_clock(explain):
    with pytest.raises(BadInput, match="speed or timestamps"):
        explain("".join(f"step {i} loss 1.0 eta 10:{i:02}:00\n" for i in range(1, 50)))


def course(step_s=0.5, stall_s=0, drift=0, every=10):
    """The steps that were logged, with their times."""
    draws = random.Random(0)
    steps_s = [
        step_s * (1 + drift * i / 2000) * draws.uniform(0.95, 1.05) + stall_s * (i % 500 == 250) for i in range(2000)
    ]
    return list(enumerate(accumulate(steps_s, initial=40)))[every::every]


def events(folder, points, **constants):
    with SummaryWriter(folder) as writer:
        for step, at in points:
            for tag, value in ({"train/loss": 1.0} | constants).items():
                writer.add_scalar(tag, value, step, walltime=1.7e9 + at, new_style=tag == "time")
            for n in range(3):
                writer.add_scalar("val/loss_step", 1.0, 3 * step + n, walltime=1.7e9 + at)
    return next(folder.iterdir())


def table(header, row, points):
    return header + "\n" + "".join(row.format(s=step, t=at, u=1.7e9 + at, n=step // 10) + "\n" for step, at in points)


TABLES = {
    "tensorboard": ("Wall time,Step,Value", "{u},{s},1.0"),
    "wandb history": (",_step,_runtime,_timestamp,train/global_step,train/loss", "{n},{n},{t},{u},{s},1.0"),
    "wandb chart": ('"Relative Time (Process)","a - _step","a - _step__MIN","a - loss"', '"{t}","{s}","{s}","1"'),
    "lightning": ("epoch,step,train/time,train_loss,val_loss", "0,{s},{t},1.0,\n0,{s},,,2.0"),
    "saved by hand": ("My run\n\nSTEP\tElapsed (s)\tLoss", "{s}\t{t}\t1\n\t\t"),
}


@pytest.mark.parametrize("name", ["events", *TABLES])
def test_metrics_give_the_step_its_stalls_and_its_drift(explain, tmp_path, name):
    def read(folder, **how):
        points = course(**how)
        return explain(
            table(*TABLES[name], points) if name in TABLES else events(tmp_path / folder, points).read_bytes()
        )

    steady = read("steady")
    assert facts(steady)["step_s"] == pytest.approx(0.5, rel=0.01) and not found(steady).keys() & {"stalls", "drift"}
    stalling = read("stalling", stall_s=50)
    assert (facts(stalling)["step_s"], facts(stalling)["stalls"]) == (pytest.approx(0.5, rel=0.01), 4)
    assert "17% of the time" in found(stalling)["stalls"]["message"] and "drift" not in found(stalling)
    drifting = read("drifting", drift=1)
    assert facts(drifting)["drift_s"] == pytest.approx((0.55, 0.95), rel=0.02) and facts(drifting)["stalls"] == 0
    assert found(drifting)["drift"]["severity"] == "warning"


def test_a_decimal_comma_and_dates(explain):
    rows = table("step;_runtime;loss", "{s};{t:.2f};1.5", course()).replace(".", ",")
    dated = "step,timestamp\n" + "".join(f"{s},{START + timedelta(seconds=at):%d/%m/%Y %T}\n" for s, at in course())
    assert [facts(explain(each))["step_s"] for each in (rows, dated)] == pytest.approx([0.5, 0.5], rel=0.01)


def test_a_spreadsheets_days_are_refused_and_its_errors_passed_over(explain):
    with pytest.raises(BadInput, match="spreadsheet's days"):
        explain("step,timestamp\n" + "".join(f"{step},{45301 + at / 86400}\n" for step, at in course()))
    rows = table("step,runtime,step_time", "{s},{t},0.5", course()).replace("\n500,", "\n495,#DIV/0!,inf\n500,")
    assert (facts(explain(rows))["mean_step_s"], facts(explain(rows))["stalls"]) == (pytest.approx(0.5, rel=0.01), 0)


def test_stalls_that_come_every_few_steps_are_the_pace(explain):
    points = [(step, 0.1 * step + step // 8) for step in range(400)]
    assert facts(explain(table(*TABLES["tensorboard"], points)))["step_s"] == pytest.approx(0.225, rel=0.02)


def test_logged_times_are_read_too(explain, tmp_path):
    file = events(tmp_path / "run", course(), time=0.5, data_time=0.4)
    rows = table("epoch,step,time,data_time", "0,{s},0.5,0.4", course())
    for answer in (explain(gzip.compress(file.read_bytes()[:-7])), explain(rows)):
        assert (facts(answer)["step_s"], facts(answer)["data_share"]) == pytest.approx((0.5, 0.8))


def test_metrics_without_a_time_say_what_to_give(explain):
    with pytest.raises(BadInput, match="CSVLogger writes none"):
        explain(table("epoch,step,train_loss", "0,{s},1.0", course()))


def test_a_column_of_steps_hides_nothing_else(explain):
    post = "| step | loss |\n| 1 | 2.0 |\n| 2 | 1.9 |\n\nRuntimeError: CUDA error: out of memory\n"
    assert found(explain(post)).keys() == {"out-of-memory"}
    with pytest.raises(BadInput, match="differ"):
        explain("gpus,steps,time\n1,100,50\n1,100,90\n2,100,30\n")
    with_config = table("step,_runtime,world_size,step_time", "{s},{t},8,0.5", course())
    assert (facts(explain(with_config))["workers"], facts(explain(with_config))["step_s"]) == ([8], 0.5)


def test_two_runs_are_compared_by_their_steps_or_their_gpus(tmp_path):
    folders = [tmp_path / name for name in ("Jan10_09-20-37_gpu-a", "Jan10_10-20-12_gpu-a", "1gpu", "4gpu")]
    for folder, step_s in zip(folders, (0.5, 0.25, 0.5, 0.8), strict=True):
        events(folder, course(step_s), **{"batch_size_per_gpu": 32} if folder in folders[2:] else {})
    unnamed = scalelab.explain_files(folders[:2]).as_dict()
    assert "Jan10_10-20-12 makes 2.00× as many steps" in found(unnamed)["two-runs"]["message"]
    assert facts(unnamed)["workers"] == [None] and "gpu-a" not in str(unnamed["findings"])
    (folders[2] / "hparams.yaml").write_text("lr: 0.1")
    assert len(scalelab.explain_files(folders[2]).as_dict()["files"]) == 1
    assert facts(scalelab.explain_files(folders[2:]).as_dict())["speedup"] == pytest.approx(2.5)


def test_a_chart_holds_several_runs(explain):
    rows = [f'"{at}","{step}","1","",""' for step, at in course()] + [
        f'"{at}","","","{step}","1"' for step, at in course(1)
    ]
    header = '"Relative Time (Process)","bf16 - _step","bf16 - loss","fp32 - _step","fp32 - loss"\n'
    assert "fp32 makes 0.500×" in found(explain(header + "\n".join(rows)))["two-runs"]["message"]


def test_a_command_and_the_tokens_of_a_step_below_the_only_run(explain):
    below = "Launched with `torchrun --nproc_per_node=4 train.py`\ntokens per iteration will be: 65,536\n"
    answer = explain(log("iter {i}: loss 5.5, time 2000.00ms, mfu 9%") + below)
    assert [facts(answer)[key] for key in ("workers", "step_s", "tokens_per_s")] == [[4], 2, 32768]
    tried = explain(log("iter {i}: loss 5.5, time 2000.00ms") + "I also tried `torchrun --nproc_per_node=4 train.py`")
    assert facts(tried)["workers"] == [None]


PROFILE = """FIT Profiler Report
|  Action                                       |  Mean duration (s)|  Num calls  |  Total time (s) |  Percentage %   |
-----------------------------------------------------------------------------------------------------------------------
|  Total                                        |  -                |  9000       |  200.0          |  100 %          |
-----------------------------------------------------------------------------------------------------------------------
|  run_training_epoch                           |  190.0            |  1          |  190.0          |  95.0           |
|  run_training_batch                           |  0.1              |  1000       |  100.0          |  50.0           |
|  [LightningModule]Net.optimizer_step          |  0.099            |  1000       |  99.0           |  49.5           |
|  [_TrainingEpochLoop].train_dataloader_next   |  0.07             |  1000       |  70.0           |  35.0           |
|  [Strategy]SingleDeviceStrategy.backward      |  0.06             |  1000       |  60.0           |  30.0           |
|  [Callback]ModelCheckpoint{'monitor': None, 'mode': 'min'}.on_train_epoch_end |  10.0 |  1 |  10.0 |  5.0           |
"""


def test_lightnings_rows_that_hold_each_other_count_once(explain):
    answer = explain(PROFILE)
    assert (facts(answer)["total_s"], facts(answer)["covered_s"]) == (200, 180)
    assert "35% of the run" in found(answer)["input-bound"]["message"]


def test_an_old_profile_is_held_against_the_progress_bar(explain):
    rows = "Action | Mean duration (s) | Total time (s)\nmodel_forward | 0.1 | 20\nmodel_backward | 0.2 | 40\n"
    bar = "Epoch 1/1 ━━━━━━━━ 100/100 0:05:00 • 3.00s/it v_num: 0\n"
    assert "took 10.0 min, of which the profiler's rows cover 60.0 s" in explain(bar + rows)["findings"][0]["message"]
    assert "Nothing says how long" in explain(rows)["findings"][-1]["message"]


NEW = (
    "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {} GiB. GPU 1 has a total capacity of 80.00"
    " GiB of which {} GiB is free. {}Of the allocated memory {} GiB is allocated by PyTorch, and {} GiB is reserved by "
    "PyTorch but unallocated. If reserved but unallocated memory is large try setting"
)
OLD = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 16.00 GiB total capacity; {})"
OWN = "Including non-PyTorch memory, this process has {} GiB memory in use. "


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (NEW.format(2, 0.5, OWN.format(79.4), 75, 3), "full"),
        (NEW.format(2, 0.5, "Process 7 has 79.4 GiB memory in use. ", 77, 1), "full"),  # itself, seen from a container
        (NEW.format(2, 0.5, OWN.format(79.4), 55, 23), "fragmented"),
        (NEW.format(30, 0.5, OWN.format(79.4), 66, 12), "full"),
        (NEW.format(2, 0.5, "Process 7 has 60 GiB memory in use. " + OWN.format(19.4), 18, 0.5), "another process"),
        (NEW.format(200, 70, OWN.format(9.4), 8, 0.5), "one tensor"),
        (NEW.format(2, 39, OWN.format(40.9) + "40.00 GiB allowed; ", 39, 0.5), "limited"),
        (NEW.format(2, 0.5, OWN.format(79.4), 55, 23).replace(" GiB is", "\nGiB is"), "fragmented"),
        (OLD.format("8.00 GiB already allocated; 0 bytes free; 15.00 GiB reserved in total by PyTorch"), "fragmented"),
        (OLD.format("3.00 GiB already allocated; 10.00 MiB free; 100.00 MiB cached"), "another process"),
        (OLD.format("1.00 GiB already allocated; 3.00 GiB free; 1.00 GiB reserved in total by PyTorch"), None),
        ("RuntimeError: CUDA error: out of memory", None),
    ],
)
def test_out_of_memory_has_its_cause(explain, message, cause):
    answer = explain(f"Traceback (most recent call last):\n{message}\n{OLD.format('')}" if cause else message)
    assert facts(answer)["cause"] == cause
    assert ("DDP does not pool memory" in found(answer)["out-of-memory"]["message"]) == (cause != "limited")


def all_reduce(card, hosts, gpus, *busbw):
    ranks = "".join(
        f"#  Rank {n} Group 0 Pid 1 on node{n // gpus} device {n % gpus} [0x1a] {card}\n" for n in range(hosts * gpus)
    )
    rows = (
        f"{2**at} {2**at // 4} float sum -1 {2**at / gb_s / 500:.1f} {gb_s / 2:.2f} {gb_s} 0\n"
        for at, gb_s in enumerate(busbw, 31 - len(busbw))
    )
    return f"{ranks}# size count type redop root time algbw busbw\n{''.join(rows)}"


@pytest.mark.parametrize(
    ("output", "ids"),
    [
        (all_reduce("NVIDIA H100 80GB HBM3", 1, 8, 200, 400, 470), {"link-speed"}),
        (all_reduce("NVIDIA H100 80GB HBM3", 1, 8, 20, 21, 22), {"slow-link"}),
        (all_reduce("NVIDIA H100 PCIe", 1, 8, 20, 21, 22), {"link-speed"}),
        (all_reduce("NVIDIA A100-SXM4-40GB", 1, 2, 60, 65, 70), {"link-speed"}),
        (all_reduce("NVIDIA A100-SXM4-80GB", 2, 8, 11, 12, 12), {"slow-link"}),
        (all_reduce("NVIDIA L40S", 2, 4, 10, 22, 8, 7), {"link-speed", "bandwidth-cliff"}),
        (all_reduce("NVIDIA L40S", 2, 4, 20, 6, 7, 22), {"link-speed"}),
    ],
)
def test_a_cliff_and_a_link_far_below_its_hardware(explain, output, ids):
    assert found(explain(output)).keys() == ids


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("Batch 8 per GPU\n4 GPUs: 1 s per step\n2 nodes x 4 GPUs: 3 s per step", "--gpus 4,8 --gpus-per-node 4"),
        ("1 node: 1 s per step\n2 nodes: 3 s per step", "--gpus 8,16 --gpus-per-node 8"),
        ("nodes,gpus_per_node,samples/s\n1,1,100\n1,8,780\n4,8,900", "--gpus 8,32 --gpus-per-node 8"),
        ("4 GPUs (1 node): 400 samples/s\n8 GPUs, 2 nodes: 300 samples/s", "--gpus 4,8 --gpus-per-node 4"),
        ("gpus,samples/s\n8,400\n16,300", "probably crosses"),
        ("gpus,samples/s\n4,400\n2x4,300", "--gpus 4,8 --gpus-per-node 4"),
        (
            "torchrun --nproc_per_node 2 a.py\nstep 1 loss 1 90 samples/s\n"
            "torchrun --nnodes 2 --nproc_per_node 2 a.py\nstep 1 loss 1 70 samples/s",
            "--gpus 2,4 --gpus-per-node 2",
        ),
        ("nodes,gpus_per_node,samples/s\n1,1,100\n1,8,300\n2,8,590", ""),
        ("gpus,samples/s\n1,400\n8,300", ""),
    ],
)
def test_a_loss_between_machines_names_the_network_and_the_test(explain, text, command):
    remedies = " ".join(each["remedy"] for each in explain(text)["findings"])
    assert ("suspect the network first" in remedies) == bool(command) and command in remedies
