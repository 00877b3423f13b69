"""Holds rehearsals against real processes and against published runs.

`link`, `collectives` and `presets` need only a CPU. The others need a GPU, and the public projects that lie in
--projects: `KempnerForge` at commit 01b461a, `torchtitan` at v0.1.0 with a tokenizer of Llama 3's size, and `nanoGPT`
with its shakespeare_char data prepared. Needs a quiet machine.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from unittest import mock

import click
import numpy as np
import torch

import scalelab
from scalelab.harness.bench import Bench
from scalelab.harness.launch import Launch
from scalelab.links import nccl_tests
from scalelab.links.link import Fabric, over_tcp
from scalelab.links.presets import PRESETS
from scalelab.rehearse.experiment import Experiment
from scalelab.timing.network import SUBNET, linked_namespaces

SCRIPTS = Path(__file__).parent / "scripts"
PARALLEL = str(SCRIPTS / "parallel.py")
EVIDENCE = SCRIPTS.parents[2] / "shared" / "evidence" / "nccl-tests"  # left out where it is absent
OUTPUTS = {
    "old_8xA100_allreduce.txt": ("all_reduce", 8),
    "old_8xA100_allgather.txt": ("all_gather", 8),
    "new_infiniband.txt": ("all_reduce", 16),
}
SIZES = [2**21, 2**25, 2**29]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
RATES_MBIT_S = {"mlp": [5000, 400, 35], "cnn": [5000, 300, 22]}  # for DDP; FSDP2 sends twice as much
KINDS = ["ddp", "fsdp1", "fsdp2", "hsdp", "tp", "fsdp2+tp", "functional", "functional --compile", "ddp --compile"]
# GPUs: the per-GPU batch, its accumulation, and the published seconds in a step and GiB allocated at the peak.
KEMPNER = {1: (2, 4, 3.13, 80.7), 2: (2, 4, 3.50, 62.4), 4: (4, 2, 3.36, 61.1)}
KEMPNER_ARGUMENTS = """scripts/train.py configs/train/debug.toml --model.dim=4096 --model.n_layers=32 --model.n_heads=32
--model.n_kv_heads=8 --model.vocab_size=128256 --model.ffn_dim_multiplier=1.3 --model.max_seq_len=4096
--model.rope_theta=500000.0 --train.activation_checkpointing=full --optimizer.fused=true --train.max_steps=1000
--train.seq_len=4096 --train.compile_model=true --metrics.log_interval=1 --metrics.enable_wandb=false
--metrics.enable_tensorboard=false --checkpoint.interval=99999 --data.file_pattern=tokenized_*.bin"""
TITAN_TOKENS_PER_S, TITAN_RESERVED_GIB = 5762, 82.4
TITAN_ARGUMENTS = """-m torchtitan.train --job.config_file torchtitan/models/llama3/train_configs/llama3_8b.toml
--training.local_batch_size 2 --training.dataset c4_test
--profiling.no-enable-profiling --metrics.no-enable-tensorboard"""
Rows = Iterator[tuple[bool, str]]


def rehearsed(command: list[str], out: Path | None, name: str, **options) -> dict:
    rehearsal = scalelab.rehearse_script(command[0], command[1:], **options)
    if out:
        rehearsal.save(out / f"{name}.json")
    return rehearsal.as_dict()


def only_runs(command: list[str], out: Path | None, name: str, gpus: int, **options) -> list[dict]:
    """A real row needs neither the baseline of one GPU nor the fewest GPUs that fit, and each can cost minutes."""
    add = Experiment._add
    with mock.patch.object(Experiment, "_add", lambda self, variant, count: count == gpus and add(self, variant, gpus)):
        return rehearsed(command, out, name, gpus=gpus, **options)["runs"]


def on_cpu(command: list[str]) -> list[str]:
    return [*(f"{name}={value}" for name, value in ON_CPU.items()), *command]


@contextmanager
def real_rounds(arguments: list[str], rates: list[int]) -> Iterator[list[list[float]]]:
    """Two real ranks time a round after each round of a rehearsal, so that the machine's drift cancels."""
    with linked_namespaces() as placement, ExitStack() as stack:
        ranks = []
        for rank in range(2):
            prefix, variables = placement(rank)
            variables |= {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "29500"}
            environment = os.environ | ON_CPU | variables | {"MASTER_ADDR": f"{SUBNET}.1"}
            command = [*prefix, sys.executable, PARALLEL, *arguments, "--rates", *map(str, rates)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes)))
            stack.callback(ranks[-1].kill)

        def steps_s() -> list[float]:
            for each in ranks:
                print(file=each.stdin, flush=True)
            return json.loads(ranks[0].stdout.readline())

        def both(bench: Bench, *given) -> None:
            measure(bench, *given)
            with bench.budget.aside():
                rounds.append(steps_s())

        steps_s()  # they have started
        rounds = []
        measure = Bench.measure
        with mock.patch.object(Bench, "measure", both):
            yield rounds


def link(_: Path, out: Path | None) -> Rows:
    for model, ddp_rates in RATES_MBIT_S.items():
        for kind, rates in {"ddp": ddp_rates, "fsdp2": [2 * rate for rate in ddp_rates]}.items():
            arguments = [kind, "--model", model]
            links = [over_tcp(rate).gbytes_s for rate in rates]
            command = on_cpu([*TORCHRUN, "2", PARALLEL, *arguments])
            with real_rounds(arguments, rates) as rounds:
                runs = only_runs(command, out, f"{model}-{kind}", 2, intra=links)
            for rate, run, *real in zip(rates, runs, *rounds, strict=True):
                real_s = statistics.geometric_mean(real)
                error, free_error = (run[key] / real_s - 1 for key in ("step_s", "free_link_step_s"))
                said = f"{model}, {kind}, {rate} Mbit/s: really {1e3 * real_s:.0f} ms in {len(real)} rounds"
                said += f", rehearsed {error:+.1%} (up to {run['high'] / real_s - 1:+.0%})"
                yield abs(error) <= 0.1, f"{said}, with a free link {free_error:+.0%}"


def collectives(_: Path, out: Path | None) -> Rows:
    for kind in KINDS:
        runs = rehearsed(on_cpu([*TORCHRUN, "4", PARALLEL, *kind.split()]), None, kind, gpus=[2, 4], budget_s=20)[
            "runs"
        ]
        for run in runs:
            command = [*TORCHRUN, str(run["gpus"]), PARALLEL, *kind.split(), "--count"]
            real = json.loads(subprocess.check_output(command, env=os.environ | ON_CPU, stderr=subprocess.DEVNULL))
            real = {key: value for key, value in real.items() if not key.endswith(" 1")}  # alone, a rank sends nothing
            own = {
                f"{each['kind']} {each['group_size']}": [each["calls"], each["bytes"]] for each in run["collectives"]
            }
            yield own == real != {}, f"{kind} on {run['gpus']}: {own}" + f", really {real}" * (own != real)


def presets(*_) -> Rows:
    """Their bandwidths come from these outputs' largest sizes, so only the smaller ones test them. It has no target."""
    fabric = Fabric(PRESETS["nvlink-a100"], PRESETS["ib-8x200g"])
    for file in filter(Path.exists, (EVIDENCE / name for name in OUTPUTS)):
        kind, ranks = OUTPUTS[file.name]
        rows = {row.bytes: row.time_us / 1e6 for row in nccl_tests.read(file.read_text())[0].rows}
        errors = {size: fabric.seconds(kind, size, fabric.first(ranks)) / rows[size] - 1 for size in SIZES}
        yield True, f"{kind} on {ranks} A100s: " + ", ".join(f"{n >> 20} MiB {each:+.0%}" for n, each in errors.items())


def kempner(projects: Path, out: Path | None) -> Rows:
    """Its data is random tokens here."""
    with tempfile.TemporaryDirectory() as data, chdir(projects / "KempnerForge"):
        np.random.default_rng(0).integers(128256, size=2**24, dtype=np.uint32).tofile(f"{data}/tokenized_0.bin")
        for gpus, (batch, accumulation, step_s, peak_gib) in KEMPNER.items():
            own = [f"--train.batch_size={batch}", f"--train.grad_accum_steps={accumulation}"]
            command = [*TORCHRUN, str(gpus), *KEMPNER_ARGUMENTS.split(), *own, f"--data.dataset_path={data}"]
            variables = [f"PYTHONPATH=.:{os.environ.get('PYTHONPATH', '')}"]
            [run] = only_runs([*variables, *command], out, f"kempner-{gpus}", gpus, gpus_per_node=4)
            error, free_error = (run[key] / step_s - 1 for key in ("step_s", "free_link_step_s"))
            peak_error = run["peak_memory_bytes"] / 2**30 / peak_gib - 1
            said = (
                f"KempnerForge on {gpus}: step {error:+.1%}, with a free link {free_error:+.1%}; peak {peak_error:+.1%}"
            )
            yield abs(error) <= 0.05 and abs(peak_error) <= 0.03, said


def titan(projects: Path, out: Path | None) -> Rows:
    with chdir(projects / "torchtitan"):
        [run] = only_runs([*TORCHRUN, "8", *TITAN_ARGUMENTS.split()], out, "torchtitan", 8)
    error = run["peak_reserved_bytes"] / 2**30 / TITAN_RESERVED_GIB - 1
    speed = f"{run['tokens_per_s'] / 8:,.0f} tokens/s for each GPU, published {TITAN_TOKENS_PER_S:,}"
    yield abs(error) <= 0.05, f"torchtitan on 8: peak {error:+.1%}; {speed}"


def quick(projects: Path, out: Path | None) -> Rows:
    """A start-up lasts until the script's first backward pass has ended."""
    nano = "train.py --dataset=shakespeare_char --gradient_accumulation_steps=64 --compile=False --eval_iters=2"
    commands = {
        "Trainer": (SCRIPTS, [sys.executable, "trainers.py", "transformers"]),
        "Lightning": (SCRIPTS, [sys.executable, "trainers.py", "lightning"]),
        "nanoGPT": (projects / "nanoGPT", [*TORCHRUN, "8", *nano.split()]),
    }
    start = Launch.start
    starts_s = []

    def timed_start(launch: Launch) -> None:
        began = time.monotonic()
        start(launch)
        starts_s.append(time.monotonic() - began)

    Launch.start = timed_start
    for name, (folder, command) in commands.items():
        starts_s.clear()
        began = time.monotonic()
        with chdir(folder):
            answer = rehearsed(command, out, name, gpus=[8, 64])
        took_s = time.monotonic() - began - sum(starts_s)
        is_whole = all(run["speedup"] for run in answer["runs"])
        yield is_whole and took_s <= 60, f"{name}: {took_s:.0f} s beyond {sum(starts_s):.0f} s. {answer['answer']}"


PARTS = {each.__name__: each for each in (link, collectives, presets, kempner, titan, quick)}


@click.command()
@click.option("--projects", type=Path, help="The folder that holds the public projects.")
@click.option("--out", type=Path, help="Keep each rehearsal's result file here.")
@click.argument("names", nargs=-1, type=click.Choice(list(PARTS)))
def main(projects: Path | None, out: Path | None, names: tuple[str, ...]) -> None:
    met = []
    for name in names or PARTS:
        if name not in ("link", "collectives", "presets") and not (projects and torch.cuda.is_available()):
            print(f"       {name}: left out, for lack of {'a GPU' if projects else '--projects'}")
            continue
        for is_met, said in PARTS[name]((projects or Path()).absolute(), out and out.absolute()):
            met.append(is_met)
            print("met   " if is_met else "MISSED", said, flush=True)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
