"""No number is read out of a sentence: it neither makes a speed-up nor changes one."""

import random
import re
from contextlib import suppress

import pytest

import scalelab
from scalelab.results import paths
from tests.explain.test_explain import found
from tests.explain.test_training_logs import NANO, bar, lightning, lines, trainer

WORDS = {
    "n": ["1", "2", "4", "8", "16"],
    "count": ["{n} GPUs", "{n} GPU", "one GPU", "four cards", "{n}x A100", "{n} nodes", "2 nodes with {n} GPUs each"],
    "value": ["800", "1,800", "0.25", "2.7k", "9.0e+02", "12", "3,5"],
    "unit": ["img/s", "samples/s", "s/it", "it/s", "s per step", "ms/step", "min per epoch", "tokens/s per GPU", "s"],
    "speed": ["{value} {unit}"],
    "batch": ["batch {n}", "batch {n} per GPU", "global batch 512", "batch size: 64", "batch_size={n}"],
    "setting": ["world_size={n}", "--nproc_per_node {n}", "num_processes: {n}", "CUDA_VISIBLE_DEVICES=0,1", "{batch}"],
    "step": ["step 100", "Step {n}", "Epoch {n}", "iter 50", "step 900 loss 2.1"],
    "scope": ["per GPU", "per node", "for each card", "weak scaling", "tensor parallel", "time per epoch"],
    "any": ["{count}", "{speed}", "{setting}", "{step}", "{scope}"],
    "verb": [
        *("never reach", "should give", "saves only", "took", "cannot beat", "don't manage", "lose", "delivered"),
        *("fall short of", "typically yield", "is nowhere near", "might hit", "promised", "drop by"),
    ],
    "lead": ["I hoped for", "The paper claims", "Without", "Nobody sees", "Forget", "Imagine", "Going to", "Not"],
    "tail": [
        *("would be nice", "was the plan", "seems wrong", "crashes", "remains a dream", "failed yesterday"),
        *("at best", "too slow", "according to Bob", "faster than before", "under MPS on one GPU", "in theory"),
    ],
}
SENTENCES = [
    "{count} {verb} {speed}",
    "{count} {verb} {value}",
    "{count}: {speed} {tail}",
    "{count}: {lead} {speed}",
    "{count}, {speed} {tail}",
    "{count} (I wish): {speed}",
    "{lead} {count}: {speed}",
    "{lead} {count}, {speed}",
    "{lead} {count}:",
    "{lead} {any}",
    "{any} {tail}",
    "{any}?",
    "{lead} {any}, {any}, {any}",
    "{any}, {any} {tail}",
    "{setting} {verb} {speed}",
    "{step} {verb} {speed}",
    "{step}: {speed} {tail}",
    "{lead} {step}: {speed}",
    "{lead} throughput: {speed}",
    "Throughput: {speed} {tail}",
    "Throughput {verb} {speed} {scope}",
    "Throughput is not {scope}",
    "Ten processes share one GPU, and MPS {verb} {speed}",
    "{lead} torchrun --nproc_per_node {n} train.py",
    "torchrun --nproc_per_node {n} train.py would give {speed}",
    "{lead} 'train_samples_per_second': {value}",
    "I expected 100%|██| 900/900 [09:00<00:00, 7.00it/s]",
    "My {count} {verb}\n800 {unit}",
]
STEP = "step {n} loss 2.1 {value} samples/s"
LOGS = [
    ("1 GPU: 200 img/s\n4 GPUs: 600 img/s", 3),
    ("Batch 32 per GPU.\n1 GPU: 0.50 seconds/iteration\n4 GPUs: 0.80 seconds/iteration", 2.5),
    ("1 GPU: 5 s/it\n2 GPUs: 4 s/it", None),
    ("1 GPU: 100 s per epoch", None),
    ("".join(f"world_size={n}\n" + lines(STEP, rate, rate + 1, rate) for n, rate in ((1, 99), (4, 299))), 3),
    ("".join(f"{n} GPUs, global batch 64:\n" + lines(NANO, ms, ms) for n, ms in ((2, 100), (8, 50))), 2),
    ("".join(f"$ torchrun --nproc_per_node {n} a.py --micro-batch-size 8\n" + bar(4) for n in (1, 2)), 2),
    (lines(STEP, 100, 100), None),
    ("", None),
    (lightning(1, 10, 800) + lightning(4, 7, 200), 2.8),
    (trainer(1, 100) + trainer(4, 250), 2.5),
]
TABLES = [
    ("gpus,img/s\n1,100\n4,300", 3),
    ("gpus,batch,s/it\n1,32,0.5\n4,32,1.0", None),
    ("Setup;Epoch time\n1 GPU;60 min\n4 GPUs;20 min", 3),
    ("Throughput below is per GPU.\n\n| GPUs | samples/s |\n|---|---|\n| 1 | 100 |\n| 4 | 90 |", 3.6),
    ("gpus global_batch s/it\n1 64 0.5\n2 64 0.25", 2),
    ("GPUs   tokens/s\n1      100\n8      700", 7),
    ("GPUs,1,2,4\ntokens/s,10k,19k,35k", 3.5),
]


def sentence(rng):
    text = rng.choice(SENTENCES)
    while "{" in text:
        text = re.sub(r"\{(\w+)\}", lambda slot: rng.choice(WORDS[slot[1]]), text)
    return rng.choice(["", "", "- ", "> "]) + text + rng.choice(["", "", "."] if text[-1].isalnum() else [""])


def speedups(explain, text):
    with suppress(scalelab.BadInput):
        facts = explain(text)["files"][0]["facts"]
        series = facts.get("series", [])
        return facts.get("speedup"), [(each["workers"], each["efficiency"], each["readings"]) for each in series]
    return None, []


@pytest.mark.parametrize(("timings", "speedup"), LOGS + TABLES, ids=lambda value: str(value)[:30])
def test_no_sentence_changes_a_speed_up_or_makes_one(explain, timings, speedup):
    wanted = speedups(explain, timings)
    assert wanted[0] == (speedup and pytest.approx(speedup))
    for seed in range(60):
        rng = random.Random(f"{timings} {seed}")
        text = timings.split("\n\n" if (timings, speedup) in TABLES else "\n")  # a table's rows stay together
        for _ in range(rng.randint(1, 6)):
            text.insert(rng.randint(0, len(text)), sentence(rng))
        assert speedups(explain, "\n".join(text)) == wanted, "\n".join(text)


def test_a_post_gets_its_timings_quoted_and_lines_that_are_read_once_filled_in(explain):
    post = "Why is it slow?\nAn epoch takes an hour on one GPU.\nFour never reach 800 img/s.\nThanks for any help.\n"
    post += "$ accelerate launch --num_processes 8 a.py --global_batch_size 64\n"  # of no run that is typed below
    answer = explain(post)
    finding = found(answer)["needs-numbers"]
    assert answer["files"][0]["facts"]["speedup"] is None and "×" not in finding["message"]
    assert [quote["line"] for quote in finding["quotes"]] == [2, 3]
    form = finding["remedy"].partition("\n")[2]
    answer = explain(post + form.replace("__", "{}").format(32, 0.5, 4, 0.8))
    assert answer["files"][0]["facts"]["speedup"] == 2.5 and "needs-numbers" not in found(answer)


def test_the_lines_to_fill_in_are_printed_apart_and_quotes_keep_no_secret(tmp_path):
    (tmp_path / "post").write_text("With HF_TOKEN=s3cr3t-value, my 4 GPUs do 800 img/s.")
    printed = str(scalelab.explain_files(tmp_path / "post"))
    assert "\n    1 GPU: __ s per step\n" in printed and "800 img/s" in printed and "s3cr3t" not in printed


def test_the_manuals_typed_lines_are_all_read(explain):
    manual = (paths.ROOT / "docs" / "explain.md").read_text("utf-8")
    examples = re.findall(r"```text\n(.*?)```", manual, re.DOTALL)
    assert len(examples) > 1
    for example in examples:
        [file] = explain(example)["files"]
        assert file["also"] == [] and all(each["speedup"] for each in file["facts"]["series"] or [{}]), example


QUESTIONS = {
    "threads-processes": (
        "My CIFAR-10 CNN does 30 it/s on one GPU and only 9 it/s on 8 GPUs when a single process drives them all. "
        "With a process for each it is much faster. How do I make the first way fast?"
    ),
    "batch-lr": (
        "I train on four GTX 1080 Ti with batch 128. Four GPUs take 4 s per batch, but one takes 0.6 s. "
        "Utilisation is 10% against 50%. What can I do?"
    ),
    "interconnect": (
        "Two containers with a GPU each are slower than one GPU, yet on the bare machine the two are twice as fast. "
        "I use DDP with a worker batch of 3, accumulated to 24, and NCCL 2.4.8."
    ),
    "raft-split": (
        "A batch of 8 clips fits on one card. Still, a step takes 5.02 s on one RTX 3090 and 2.60 s on two. "
        "6 or 12 loader workers make no difference. Why is it twice as fast?"
    ),
    "gpu-sharing": (
        "Ten processes train ten models on one GPU in 14 s, and one process takes 10 s. MPS hardly helps. How?"
    ),
}


@pytest.mark.parametrize("study", QUESTIONS)
def test_each_question_gets_its_study_and_no_speed_up(explain, study):
    answer = explain(QUESTIONS[study])
    assert f"scalelab report {study}" in found(answer)["see-study"]["remedy"]
    assert not answer["files"][0]["facts"].get("series")
