"""Diagnoses scripts whose faults are known, and compares the figures with the really cured scripts.

Needs a quiet machine. Everything runs on the CPU, at 1 and 2 workers.
"""

import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import click

SCRIPTS = Path(__file__).parent / "scripts"
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONWARNINGS": "ignore"}
TOLERANCE, MOST_UNDECIDED, MOST_SECONDS, MOST_OVERHEAD_US = 0.15, 0.10, 60, 50
FINDINGS = {
    "loader": "input-bound",
    "no_sync": "sync-every-microbatch",
    "threads": "thread-oversubscription",
    "sampler": "duplicate-data",
}


class Case(NamedTuple):
    verdict: str
    cures: tuple[str, ...] = ()  # causes, for step_s_without, or remedies, for step_s_after
    ranks: int = 2
    steps: int = 40  # for which a cured script is timed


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
    "late_rank_and_loader": Case("imbalance", ("loader", "imbalance"), steps=30),
    "slow_steps": Case("imbalance", ("imbalance",), steps=2),
}


def on_its_own(script: str, ranks: int, *args: str) -> float:
    """The step time that a script measures for itself, without scalelab."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, str(SCRIPTS / f"{script}.py"), *args]
    places = [ON_CPU | job | {"RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)]
    started = [subprocess.Popen(command, env=place, stdout=subprocess.PIPE, text=True) for place in places]
    return max(float(each) for process in started for each in re.findall("step_s=(.*)", process.communicate()[0]))


def diagnose(script: str, out: Path) -> tuple[dict, float]:
    command = [sys.executable, "-m", "scalelab", "diagnose", "--json", "--out", str(out), str(SCRIPTS / f"{script}.py")]
    start, ended = time.monotonic(), subprocess.run(command, env=ON_CPU, capture_output=True, text=True)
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
    verdicts, errors, drifts, healthy_s = Counter[str](), [], [], [0.0]
    with tempfile.TemporaryDirectory() as scratch:
        for name in list(names or CASES) * runs:
            case = CASES[name]
            arguments = [(name, case.ranks, cure, f"stopwatch={case.steps}") for cure in case.cures]
            before = [on_its_own(*each) for each in arguments]
            answer, took_s = diagnose(name, (out or Path(scratch)) / name)
            after = [on_its_own(*each) for each in arguments]
            verdict = answer["verdict"]
            outcome = "right" if verdict == case.verdict else "undecided" if verdict == "cannot-tell" else "wrong"
            verdicts[outcome] += 1
            if name == "healthy":
                healthy_s.append(took_s)
            efficiency = f"{answer['efficiency']['value']:.0%}" if answer["efficiency"] else ""
            line = (
                f"{name:<21}{outcome:<10}{verdict:<15}{efficiency:>4}{took_s:5.0f} s{1000 * answer['step_s']:6.0f} ms"
            )
            for cure, *real_s in zip(case.cures, before, after, strict=True):
                errors.append(predicted(answer, cure) / statistics.fmean(real_s) - 1)
                drifts.append(max(real_s) / min(real_s) - 1)
                line += f"; {cure} {errors[-1]:+.0%} of {1000 * real_s[0]:.0f} and {1000 * real_s[1]:.0f} ms"
            print(line, flush=True)

    total, far, added_us = verdicts.total(), sum(abs(error) > TOLERANCE for error in errors), overhead_us()
    checks = [
        (not verdicts["wrong"], f"{verdicts['wrong']} of {total} verdicts were wrong"),
        (verdicts["undecided"] <= MOST_UNDECIDED * total, f"{verdicts['undecided']} of {total} were cannot-tell"),
        (not far, f"{far} of {len(errors)} cured step times were more than {TOLERANCE:.0%} off"),
        (max(healthy_s) < MOST_SECONDS, f"the script with 50 ms steps took at most {max(healthy_s):.0f} s"),
        (added_us < MOST_OVERHEAD_US, f"observing adds {added_us:.0f} µs a step"),
    ]
    for met, text in checks:
        print("met   " if met else "MISSED", text)
    for what, values in {"error": [abs(each) for each in errors], "drift of a cured script": drifts}.items():
        print(f"{what}: median {statistics.median(values or [0]):.1%}, largest {max(values, default=0):.1%}")
    sys.exit(0 if all(met for met, _ in checks) else 1)


if __name__ == "__main__":
    main()
