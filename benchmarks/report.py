"""Sets `scalelab report` beside that of an earlier commit: its time, and the widths of its headlines' intervals."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import click

ROOT = Path(__file__).parents[1]
TARGETS = {"smoke": 0.4, "quick": 0.6}  # of the earlier commit's time
INTERVAL = re.compile(r"\(([\d.]+) to ([\d.]+)×?\)")


def headline_widths(answers: str) -> dict[str, float]:
    """High over low of each answer's first interval. Without a GPU, gpu-sharing quotes a stored run before its own."""
    widths = {}
    for study, answer in re.findall(r"^([a-z-]+): (.*)", answers, re.MULTILINE):
        intervals = INTERVAL.findall(answer)
        if intervals:
            low, high = intervals[-1 if "stored run" in answer else 0]
            widths[study] = float(high) / float(low)
    return widths


def report(tree: Path, profile: str) -> tuple[float, str]:
    """Its seconds, and its answers."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "scalelab", "report", "--profile", profile, "--out", out]
        environment = os.environ | {"PYTHONPATH": str(tree / "lib")}
        start = time.perf_counter()
        done = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
    if done.returncode:
        raise click.ClickException(done.stderr[-2000:])
    print(f"{profile}, {'now' if tree == ROOT else 'before'}: {seconds:.0f} s", flush=True)
    if profile != "smoke":
        print(done.stdout)
    return seconds, done.stdout


@click.command()
@click.option("--against", default="18ee313", show_default=True, help="The earlier commit.")
@click.option("--turns", default=3, show_default=True, help="Runs of each. They take turns to go first.")
@click.argument("profiles", nargs=-1, type=click.Choice(list(TARGETS)))
def main(against: str, turns: int, profiles: tuple[str, ...]) -> None:
    ratios = {}
    widths = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        before = Path(folder, "before")
        archive = Path(folder, "before.tar")
        subprocess.run(["git", "archive", "--output", str(archive), against], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, before)
        subprocess.run([sys.executable, "-m", "compileall", "-q", str(before / "lib"), str(ROOT / "lib")], check=True)
        for profile in profiles or TARGETS:
            seconds = {before: 0.0, ROOT: 0.0}
            for turn in range(turns):
                for tree in (ROOT, before) if turn % 2 else (before, ROOT):
                    took_s, answers = report(tree, profile)
                    seconds[tree] += took_s
                    for study, width in headline_widths(answers if profile == "quick" else "").items():
                        widths[study]["now" if tree == ROOT else "before"].append(width)
            ratios[profile] = seconds[ROOT] / seconds[before]
    for study, by_tree in widths.items():
        for when, each in by_tree.items():
            runs = ", ".join(f"{width:.2f}" for width in each)
            print(f"{study}, {when}: high over low is {statistics.geometric_mean(each):.2f} ({runs})")
    for profile, ratio in ratios.items():
        print("met   " if ratio <= TARGETS[profile] else "MISSED", f"{profile}: {ratio:.3f} of the time of {against}")
    sys.exit(any(ratio > TARGETS[profile] for profile, ratio in ratios.items()))


if __name__ == "__main__":
    main()
