"""Diagnoses and tunes four public projects on a GPU, and holds the answers against bare runs of them.

--projects holds them, unedited, with their data:

    trl                  TRL's trl/scripts/sft.py, a causal language model in model/, and texts in data/train.jsonl
    minGPT               karpathy/minGPT, with a text as input.txt
    word_language_model  from pytorch/examples, with its data
    timm                 huggingface/pytorch-image-models, with class folders of pictures in data/train and data/test

Needs a quiet machine.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click
import torch

STOPWATCH = Path(__file__).absolute().parent / "scripts" / "stopwatch.py"
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([".", os.getenv("PYTHONPATH", "")])}
NO_CUDNN = "import torch; torch.backends.cuda.enable_cudnn_sdp(False)\n"
MEMORY, FLOPS, CLAIM, OF_BY_HAND, LEAST_GRAPHED, MOST_DIAGNOSIS_S = 0.02, 0.05, 0.1, 0.9, 1.5, 25


class Job(NamedTuple):
    command: str  # after `python`
    steps: tuple[int, int]  # skipped and timed in a bare run
    finding: str
    budget_s: int = 120  # 0 where the cure is advice, and there is no patch to time
    by_hand: tuple[str, ...] = ()  # arguments that keep the training, each with NO_CUDNN
    flops: float = 0  # by the usual formula


def gpt_flops(layers: int, width: int, words: int, length: int, rows: int) -> float:
    return (6 * (12 * layers * width**2 + words * width) + 12 * layers * width * length) * length * rows


JOBS = {
    "trl": Job(
        "sft.py --model_name_or_path model --dataset_name data --output_dir out --num_train_epochs 50"
        " --save_strategy no --per_device_train_batch_size 2 --gradient_accumulation_steps 8"
        " --gradient_checkpointing true",
        (6, 30),
        "checkpointing",
        300,
        tuple(
            f"--gradient_checkpointing false --per_device_train_batch_size {16 // n} --gradient_accumulation_steps {n}"
            for n in (1, 2)
        ),
    ),
    "minGPT": Job("projects/chargpt/chargpt.py", (20, 400), "launch-bound", flops=gpt_flops(6, 192, 120, 128, 64)),
    "word_language_model": Job("main.py --accel --model Transformer --lr 5 --epochs 1000", (20, 300), "launch-bound"),
    "timm": Job(
        "train.py data --val-split test --model resnet18 --num-classes 10 -b 64 -j 1 --amp", (8, 60), "input-bound", 0
    ),
}


def bare(job: Job, folder: Path, *more: str) -> dict[str, float]:
    command = [sys.executable, STOPWATCH, *map(str, job.steps), *shlex.split(job.command), *more]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, start_new_session=True, **pipes) as running:
        output = ""
        try:
            for line in running.stdout:
                output += line
                if seen := re.match("STOPWATCH (.*)", line):
                    return json.loads(seen[1])
        finally:
            with suppress(ProcessLookupError):
                os.killpg(running.pid, signal.SIGKILL)
    raise click.ClickException(f"{job.command} failed in {folder}:\n{output[-2000:]}")


def tool(job: Job, folder: Path, *words: object) -> tuple[dict, float]:
    command = [sys.executable, "-m", "scalelab", *map(str, words), "--json", sys.executable, *shlex.split(job.command)]
    began = time.monotonic()
    return json.loads(subprocess.check_output(command, cwd=folder, env=ENVIRONMENT)), time.monotonic() - began


def diagnosed(job: Job, folder: Path, out: Path, own: dict[str, float]) -> Iterator[tuple[bool, str]]:
    answer, took_s = tool(job, folder, "diagnose", "--out", out)
    error = answer["memory"]["peak_bytes"] / own["peak_bytes"] - 1
    yield abs(error) <= MEMORY, f"peak memory is {error:+.1%} from a bare run's {own['peak_bytes'] / 2**20:,.0f} MiB"
    if job.flops:
        error = answer["flops_per_step"] / job.flops - 1
        yield abs(error) <= FLOPS, f"FLOPs are {error:+.1%} from the formula"
    said = {each["id"]: f"{each['message']} {each['remedy']}" for each in answer["findings"]}
    yield job.finding in said, f"{job.finding}: {said.get(job.finding, 'not named')}"
    beyond_s = took_s - own["startup_s"]
    yield beyond_s <= MOST_DIAGNOSIS_S, f"diagnose took {beyond_s:.0f} s beyond a start-up of {own['startup_s']:.0f} s"


def tuned(job: Job, folder: Path, out: Path, own: dict[str, float]) -> Iterator[tuple[bool, str]]:
    if not job.budget_s:
        return
    answer, took_s = tool(job, folder, "tune", "--budget", job.budget_s, "--out", out)
    yield took_s <= job.budget_s, f"tune took {took_s:.0f} s of {job.budget_s}"
    if not answer["patch"]:
        yield False, answer["answer"]
        return
    patched = shutil.copytree(folder, folder.with_name("patched"), copy_function=os.link, symlinks=True)
    subprocess.run(["patch", "-s", "-p1", "-i", out / "tune.patch"], cwd=patched, check=True)
    step_s = bare(job, patched, *answer["arguments"])["step_s"]
    real, claim = own["step_s"] / step_s, answer["speedup"]["value"]
    steps = f"{1e3 * own['step_s']:.3g} to {1e3 * step_s:.3g} ms"
    names = ", ".join(each["id"] for each in answer["changes"])
    yield abs(real / claim - 1) <= CLAIM, f"claimed {claim:.2f}×, really {real:.2f}× ({steps}); {names}"
    if job.finding == "launch-bound":
        yield real >= LEAST_GRAPHED, f"{real:.2f}× against {LEAST_GRAPHED}×"
    if job.by_hand:
        script = folder / job.command.split()[0]
        script.write_text(NO_CUDNN + script.read_text())
        best_s = min(bare(job, folder, *shlex.split(each))["step_s"] for each in job.by_hand)
        yield best_s / step_s >= OF_BY_HAND, f"{best_s / step_s:.0%} of the {own['step_s'] / best_s:.2f}× by hand"


@click.command()
@click.option("--projects", type=Path, default=".", help="The folder that holds the public projects.")
@click.option("--only", type=click.Choice(["diagnose", "tune"]))
@click.option("--out", type=Path, help="Keep each project's results here.")
@click.argument("names", nargs=-1, type=click.Choice(list(JOBS)))
def main(projects: Path, only: str | None, out: Path | None, names: tuple[str, ...]) -> None:
    missed = False
    for name in names or JOBS:
        if not (projects / name).is_dir() or not torch.cuda.is_available():
            print(f"       {name}: left out, for lack of {'a GPU' if (projects / name).is_dir() else 'its folder'}")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(projects / name, Path(scratch, "original"))
            own = bare(JOBS[name], folder)
            for check in {"diagnose": [diagnosed], "tune": [tuned]}.get(only, [diagnosed, tuned]):
                for met, said in check(JOBS[name], folder, (out or Path(scratch)).absolute() / name, own):
                    print("met   " if met else "MISSED", f"{name}: {said}", flush=True)
                    missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
