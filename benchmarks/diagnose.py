"""Diagnoses scripts whose faults are known, and in the first pass compares the figures with the really cured scripts.

It also counts how often a line marked `# CULPRIT` is among the top three lines, or is a finding's `where`. The
scripts of ../shared/cases are left out where that folder is absent. Needs a quiet machine. Everything runs on the CPU,
at 1 and 2 workers.
"""

import itertools
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import click

SCRIPTS = Path(__file__).parent / "scripts"
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONWARNINGS": "ignore"}
SHARED = SCRIPTS.parents[2] / "shared" / "cases" / "scripts"
TOLERANCE, MOST_UNDECIDED, LEAST_NAMED, MOST_OVERHEAD_US, MOST_PASS_S = 0.15, 0.10, 0.9, 50, 1800
MOST_SECONDS = {"one_device": 25, "healthy": 40}  # beyond the script's own start-up
FINDINGS = {
    "loader": "input-bound",
    "no_sync": "sync-every-microbatch",
    "threads": "thread-oversubscription",
    "sampler": "duplicate-data",
    "anomaly": "anomaly-detection",
}


class Case(NamedTuple):
    verdict: str  # or the right ones, apart by spaces
    cures: tuple[str, ...] = ()  # causes, for step_s_without, or remedies, for step_s_after
    ranks: int = 2
    steps: int = 40  # for which a cured script is timed
    args: tuple[str, ...] = ()


CASES = {
    "healthy": Case("scales-well"),
    "healthy_spawn": Case("scales-well"),
    "shared_disk": Case("input", ("input",)),
    "one_device": Case("single-device", ("loader",), ranks=1),
    "slow_epoch_start": Case("input", ("loader",)),
    "large_gradients": Case("communication", ("communication",)),
    "late_now_and_then": Case("imbalance", ("imbalance",)),
    "every_microbatch": Case("communication", ("no_sync",), steps=30),
    "too_many_threads": Case("contention", ("threads",)),
    "no_sampler": Case("duplicate-data", ("sampler",)),
    "tiny_batch": Case("fixed-cost"),
    "disk_and_late_rank": Case("input", ("input",)),
    "late_rank_and_loader": Case("imbalance", ("input", "imbalance"), steps=30),
    "slow_steps": Case("imbalance", ("imbalance",), steps=2),
    "no_exchange": Case("no-gradient-exchange"),
    "anomaly_left_on": Case("scales-well", ("anomaly",)),
    "no_loader": Case("input", ("input",)),
    "sharded_model": Case("communication"),
}
SHARED_CASES = {
    "uneven_lengths": Case("imbalance"),
    "stream_not_split": Case("epoch-not-split", args=("--seed-per-rank",)),
    "gc_each_step": Case("scales-well"),
    "rank0_histograms": Case("imbalance scales-well"),  # one worker has the chore too, so it is near 80% of linear
    "workers_restart": Case("input"),
}
CASES |= SHARED_CASES if SHARED.is_dir() else {}


def on_its_own(script: str, ranks: int, *args: str) -> float:
    """The step time that a script measures for itself, without scalelab."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, str(SCRIPTS / f"{script}.py"), *args]
    places = [ON_CPU | job | {"RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)]
    started = [subprocess.Popen(command, env=place, stdout=subprocess.PIPE, text=True) for place in places]
    return max(float(each) for process in started for each in re.findall("step_s=(.*)", process.communicate()[0]))


def folder_of(script: str) -> Path:
    return SHARED if script in SHARED_CASES else SCRIPTS


def names_culprit(script: str, answer: dict) -> bool | None:
    text = (folder_of(script) / f"{script}.py").read_text().splitlines()
    culprits = {(f"{script}.py", number) for number, line in enumerate(text, 1) if line.endswith("# CULPRIT")}
    places = [*answer["lines"][:3], *(finding["where"] for finding in answer["findings"] if finding["where"])]
    return any((place["file"], place["line"]) in culprits for place in places) if culprits else None


def startup_s(script: str) -> float:
    """From the script's own command to the end of its second step."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2"] * (CASES[script].ranks > 1)
    start, command = time.monotonic(), [sys.executable, *launcher, f"{script}.py", "stopwatch=1"]
    with subprocess.Popen(
        command, env=ON_CPU, cwd=SCRIPTS, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as running:
        running.stdout.readline()
        took_s = time.monotonic() - start
        running.communicate()
    return took_s


def diagnose(script: str, out: Path) -> tuple[dict, float]:
    command = [sys.executable, "-m", "scalelab", "diagnose", "--json", "--out", str(out.absolute())]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2"] * (
        script not in ("one_device", "healthy_spawn")
    )
    command += [sys.executable, *launcher, f"{script}.py", *CASES[script].args]
    start = time.monotonic()
    ended = subprocess.run(command, env=ON_CPU, cwd=folder_of(script), capture_output=True, text=True)
    if ended.returncode:
        raise click.ClickException(f"{script}: {ended.stderr}")
    return json.loads(ended.stdout), time.monotonic() - start


def predicted(answer: dict, cure: str) -> float:
    if cure in FINDINGS:
        return next((each["step_s_after"] for each in answer["findings"] if each["id"] == FINDINGS[cure]), 0) or 0
    return next((each["step_s_without"] for each in answer["causes"] if each["id"] == cure), 0)


def overhead_us() -> float:
    """What the probe adds to a tiny step while it observes it, from turns with and without it in one process."""
    ended = subprocess.run([sys.executable, str(SCRIPTS / "overhead.py")], capture_output=True, text=True, check=True)
    return float(ended.stdout)


@click.command()
@click.option("--runs", default=3, show_default=True, type=click.IntRange(1))
@click.option("--out", type=Path, help="Keep each script's latest report here.")
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
def main(runs: int, out: Path | None, names: tuple[str, ...]) -> None:
    verdicts, errors, drifts, named, beyond_s, began = Counter[str](), [], [], [], defaultdict(list), time.monotonic()
    ended_at = {}
    with tempfile.TemporaryDirectory() as scratch:
        for run, name in itertools.product(range(runs), names or CASES):
            case = CASES[name] if run == 0 else CASES[name]._replace(cures=())
            arguments = [(name, case.ranks, cure, f"stopwatch={case.steps}") for cure in case.cures]
            before = [on_its_own(*each) for each in arguments]
            answer, took_s = diagnose(name, (out or Path(scratch)) / name)
            after = [on_its_own(*each) for each in arguments]
            verdict = answer["verdict"]
            outcome = (
                "right" if verdict in case.verdict.split() else "undecided" if verdict == "cannot-tell" else "wrong"
            )
            verdicts[outcome] += 1
            if name in MOST_SECONDS:
                beyond_s[name].append(took_s - startup_s(name))
            named += [] if (found := names_culprit(name, answer)) is None else [found]
            efficiency = f"{answer['efficiency']['value']:.0%}" if answer["efficiency"] else ""
            line = (
                f"{name:<21}{outcome:<10}{verdict:<21}{efficiency:>4}{took_s:5.0f} s{1000 * answer['step_s']:6.0f} ms"
            )
            line += "; CULPRIT NOT NAMED" * (found is False)
            for cure, *real_s in zip(case.cures, before, after, strict=True):
                errors.append(predicted(answer, cure) / statistics.fmean(real_s) - 1)
                drifts.append(max(real_s) / min(real_s) - 1)
                line += f"; {cure} {errors[-1]:+.0%} of {1000 * real_s[0]:.0f} and {1000 * real_s[1]:.0f} ms"
            print(line, flush=True)
            ended_at[run] = time.monotonic()

    pass_s = max(b - a for a, b in itertools.pairwise([began, *ended_at.values()]))
    total, far, added_us = verdicts.total(), sum(abs(error) > TOLERANCE for error in errors), overhead_us()
    checks = [
        (not verdicts["wrong"], f"{verdicts['wrong']} of {total} verdicts were wrong"),
        (verdicts["undecided"] <= MOST_UNDECIDED * total, f"{verdicts['undecided']} of {total} were cannot-tell"),
        (not far, f"{far} of {len(errors)} cured step times were more than {TOLERANCE:.0%} off"),
        (sum(named) >= LEAST_NAMED * len(named), f"the culprit was named in {sum(named)} of {len(named)}"),
        (pass_s < MOST_PASS_S, f"a pass took at most {pass_s / 60:.0f} minutes"),
        *(
            (max(each) <= MOST_SECONDS[name], f"{name} took {min(each):.0f} to {max(each):.0f} s beyond its start-up")
            for name, each in beyond_s.items()
        ),
        (added_us < MOST_OVERHEAD_US, f"observing adds {added_us:.0f} µs a step"),
    ]
    for met, text in checks:
        print("met   " if met else "MISSED", text)
    for what, values in {"error": [abs(each) for each in errors], "drift of a cured script": drifts}.items():
        print(f"{what}: median {statistics.median(values or [0]):.1%}, largest {max(values, default=0):.1%}")
    sys.exit(0 if all(met for met, _ in checks) else 1)


if __name__ == "__main__":
    main()
