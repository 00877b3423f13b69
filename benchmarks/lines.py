"""Compares the cost that a diagnosis gives a faulty line with what the script saves, on its own, without that line.

It is meant for a GPU, where a host clock would blame the line that waits.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click

SCRIPT = Path(__file__).parent / "scripts" / "one_fault.py"
FAULTS = {
    line.split()[-1]: number for number, line in enumerate(SCRIPT.read_text().splitlines(), 1) if "# FAULT" in line
}
TOLERANCE = 0.2


def output(*arguments: str) -> str:
    return subprocess.check_output([sys.executable, *arguments], cwd=SCRIPT.parent, text=True)


def on_its_own(*faults: str) -> float:
    return float(output(SCRIPT.name, *faults, "stopwatch=30").partition("=")[2])


@click.command()
@click.option("--out", type=Path, help="Keep each fault's report here.")
@click.argument("names", nargs=-1, type=click.Choice(list(FAULTS)))
def main(out: Path | None, names: tuple[str, ...]) -> None:
    healthy_s, errors = on_its_own(), []
    for fault in names or FAULTS:
        with tempfile.TemporaryDirectory() as scratch:
            options = ["--json", "--out", str((out or Path(scratch)).absolute() / fault)]
            answer = json.loads(output("-m", "scalelab", "diagnose", *options, sys.executable, SCRIPT.name, fault))
        cost_s = sum(line["seconds"] for line in answer["lines"] if line["line"] == FAULTS[fault])
        errors.append(abs(cost_s / (saved_s := on_its_own(fault) - healthy_s) - 1))
        figures = f"its line costs {1000 * cost_s:.1f} ms, and removing it saves {1000 * saved_s:.1f} ms"
        print("met   " if errors[-1] <= TOLERANCE else "MISSED", f"{fault}: {figures}", flush=True)
    print(f"Without a fault, a step takes {1000 * healthy_s:.1f} ms.")
    sys.exit(max(errors) > TOLERANCE)


if __name__ == "__main__":
    main()
