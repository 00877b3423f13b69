"""The command line. Heavy modules are imported inside the commands, so that --help answers at once."""

import json
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from scalelab import __version__, paths, runs
from scalelab.catalog import ANSWERS, PROFILES, QUESTIONS
from scalelab.errors import BadInput, RunFailed
from scalelab.report import NoJupyter, needs_jupyter

FOLDER = click.Path(file_okay=False, path_type=Path)
EPILOG = (
    f"\b\nStudies: {', '.join(QUESTIONS)}. Without one, all of them.\nEach notebook's first cell lists its parameters."
)
JSON_OPTION = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")
PAGE_OPTION = click.option("--out", type=FOLDER, help="Also write a page with plots into this folder.")
Pairs = tuple[tuple[str, str], ...]


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def cli() -> None:
    """Find out by experiment why more GPUs, processes or threads made training slower."""


def study_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in [
        click.option("--fresh", is_flag=True, help="Measure everything again instead of resuming a stopped run."),
        click.option(
            "-p", "pairs", nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter. A list is 1,2,4."
        ),
        click.option("--profile", type=click.Choice(PROFILES), help="How much to measure.  [default: quick]"),
        click.argument("studies", nargs=-1, metavar="[STUDY]..."),
    ]:
        command = option(command)
    return command


@cli.command(epilog=EPILOG)
@study_options
@click.option("--out", type=FOLDER, default="results/measured", show_default=True, help="Where the results go.")
def measure(studies: tuple[str, ...], profile: str | None, pairs: Pairs, fresh: bool, out: Path) -> None:
    """Measure studies into STUDY.json files. Needs no Jupyter."""
    from scalelab.results import save_result

    def store(result: Any) -> None:
        save_result(result, out / f"{result.study}.json")
        click.echo(out / f"{result.study}.json")

    sessions = runs.sessions(studies, profile, dict(pairs))
    with _output_folder(out):
        failures: dict[str, str] = {}
        runs.measure_all(sessions, out, fresh, store, failures)
    runs.finish(failures)


@cli.command(epilog=EPILOG)
@study_options
@click.option(
    "--from",
    "source",
    type=FOLDER,
    help="Render the results in this folder, and measure nothing. “reference” is the stored GPU runs.",
)
@click.option("--out", type=FOLDER, help="Where it goes.  [default: results/report, or results/gpu for the reference]")
def report(
    studies: tuple[str, ...], profile: str | None, pairs: Pairs, fresh: bool, source: Path | None, out: Path | None
) -> None:
    """Measure studies and render their notebooks into HTML."""
    needs_jupyter("" if source else " Or store the results with “scalelab measure”, and render them elsewhere.")
    from scalelab.answers import load_answer
    from scalelab.report.pages import publish, write_index

    shipped = source is not None and paths.located(source) != source
    out, source = out or Path("results", "gpu" if shipped else "report"), source and paths.located(source)
    if source and (profile or pairs or fresh):
        raise BadInput("--from measures nothing, so it does not go with --profile, -p or --fresh.")
    if source and not studies and (answers := [file for kind in ANSWERS if (file := source / f"{kind}.json").exists()]):
        for found in list(map(load_answer, answers)):
            with _output_folder(out):
                _answer(found, False, out)
        if not any((source / f"{study}.json").exists() for study in QUESTIONS):
            return
    stored = runs.stored(studies, source) if source else []
    sessions = [] if source else runs.sessions(studies, profile, dict(pairs))
    failures: dict[str, str] = {}

    def render(result: Any) -> None:
        click.echo(f"{result.study}: {publish(result, out)}\n")
        write_index(out, failures)

    with _output_folder(out):
        for result in stored:
            with runs.failure_of(result.study, failures):
                render(result)
        if sessions:
            runs.measure_all(sessions, out, fresh, render, failures)
        write_index(out, failures)
    click.echo(f"Report: {out / 'index.html'}")
    runs.finish(failures)


def _counts(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of counts, such as 1,2,4.") from None


@cli.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--workers", callback=_counts, metavar="1,2", help="Worker counts.  [default: 1 and all GPUs, or 1,2 on a CPU]"
)
@click.option("--budget", default=120.0, show_default=True, metavar="SECONDS", help="Time to take, start-up aside.")
@click.option("--startup", type=float, metavar="SECONDS", help="Time for a first step.  [default: the budget, or 60]")
@click.option("--writable", type=FOLDER, multiple=True, help="A folder that the script may really change.")
@click.option("--out", type=FOLDER, default="results/diagnosis", show_default=True, help="Where the report goes.")
@JSON_OPTION
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module, as in python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def diagnose(
    script: str, args: tuple[str, ...], budget: float, startup: float | None, out: Path, as_json: bool, **more: Any
) -> None:
    """Say why an unmodified training script does not scale. Options go before SCRIPT."""
    from scalelab.diagnose.cluster import torchrun_rank
    from scalelab.diagnosis import diagnose_script

    with _output_folder(None if torchrun_rank()[0] else out):
        if diagnosis := diagnose_script(script, args, budget_s=budget, startup_s=startup, **more):
            _answer(diagnosis, as_json, out)


@cli.command()
@PAGE_OPTION
@JSON_OPTION
@click.argument("files", nargs=-1, metavar="FILE_OR_DIR...")
def explain(files: tuple[str, ...], out: Path | None, as_json: bool) -> None:
    """Explain logs, traces and timing tables.

    It reads NCCL logs, topologies, nccl-tests output, GPU logs, profiler traces and tables. Files are recognised by
    their content, and read together. A dash, or no file after a pipe, is standard input.
    """
    from scalelab.explanation import explain_files

    if not files and sys.stdin.isatty():
        raise BadInput("Give a file or a folder, or pipe one in.")
    with _output_folder(out):
        _answer(explain_files(files or "-"), as_json, out)


@cli.command()
@click.option("--step-s", type=float, help="One worker's step time.")
@click.option("--worker-batch", type=float, help="Its samples in a step.")
@click.option("--grad-mb", type=float, help="The gradients' size: 4 MB for a million float32 weights.")
@click.option("--diagnosis", metavar="PATH", help="Take those three from a result of `scalelab diagnose`.")
@click.option("--gpus-per-node", default=8, show_default=True)
@click.option("--intra-gbytes-s", type=float, help="Bus bandwidth within a node.")
@click.option("--inter-gbytes-s", type=float, help="Bus bandwidth between nodes: 12.5 for 100 Gb/s.")
@click.option(
    "--intra", metavar="LINK", help="Or a preset such as nvlink-a100, nccl-tests output, or interconnect.json."
)
@click.option("--inter", metavar="LINK", help="The same between nodes, such as ib-100g or ethernet-25g.")
@click.option("--overlap", type=float, help="The share of a step that can hide the all-reduce.  [default: 0]")
@click.option("--workers", callback=_counts, metavar="4,8,16", help="Worker counts.  [default: 2 to 1,024]")
@click.option("--global-batch", type=float, help="Scale strongly, splitting this batch. Needs a curve.")
@click.option("--curve", metavar="8:0.05,32:0.07", help="One worker's measured step time by batch, or batch-lr.json.")
@click.option("--critical-batch", metavar="N", help="Also forecast time to accuracy. A number, or batch-lr.json.")
@click.option("--fewest-steps", type=float, help="Steps to accuracy at a very large batch.")
@PAGE_OPTION
@JSON_OPTION
def forecast(out: Path | None, as_json: bool, **given: Any) -> None:
    """Model throughput and efficiency on more GPUs."""
    from scalelab.forecast import forecast_scaling

    for name in ("intra", "inter"):
        if (typed := given.pop(f"{name}_gbytes_s")) is not None:
            if given[name]:
                raise BadInput(f"Give --{name} or --{name}-gbytes-s, and not both.")
            given[name] = typed
    found = forecast_scaling(**{name: value for name, value in given.items() if value is not None})
    with _output_folder(out):
        _answer(found, as_json, out)


@cli.command()
@PAGE_OPTION
@JSON_OPTION
@click.argument("a")
@click.argument("b")
def compare(a: str, b: str, out: Path | None, as_json: bool) -> None:
    """Set two stored results side by side.

    Compare before and after a fix, or two machines. Each is a result file, a folder of them, or “reference”
    for the stored GPU runs.
    """
    from scalelab.difference import compare_results

    found = compare_results(a, b)
    with _output_folder(out):
        _answer(found, as_json, out)


@cli.command()
@click.argument("folder", type=FOLDER, default="scalelab-notebooks")
def notebooks(folder: Path) -> None:
    """Copy the notebooks into a folder, to edit. No file is overwritten."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for shipped in sorted(paths.NOTEBOOKS.glob("*.ipynb")):
            if not os.path.lexists(copy := folder / shipped.name):
                shutil.copyfile(shipped, copy)
                click.echo(copy)
            elif not (copy.is_file() and copy.read_bytes() == shipped.read_bytes()):
                click.echo(f"{copy} differs from the shipped one, and was kept.")
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}.") from None
    install = "" if find_spec("jupyterlab") else "pip install jupyterlab && "
    click.echo(f"Open them with: {install}jupyter lab {shlex.quote(str(folder))}")


def _answer(found: Any, as_json: bool, out: Path | None) -> None:
    """Print an answer, and then write its page, so that a page that fails loses nothing."""
    click.echo(json.dumps(found.as_dict(), indent=2) if as_json else str(found))
    try:
        if out:
            click.echo(f"\nReport: {found.report(out)}", err=as_json)
    except NoJupyter as reason:
        click.echo(f"\n{reason} Or render the result elsewhere, with “scalelab report --from {out}”.", err=True)


@contextmanager
def _output_folder(out: Path | None) -> Iterator[None]:
    from filelock import FileLock, Timeout

    if out is None:
        yield
        return
    lock = FileLock(out / ".lock", timeout=0)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise BadInput(f"Another scalelab is writing to {out}. Wait for it, or give another --out.") from None
    except OSError as error:
        raise BadInput(f"Cannot write to {out}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def main() -> None:
    for name in ("SIGTERM", "SIGHUP"):  # clean up as after Ctrl-C, unless nohup said otherwise
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        cli.main(prog_name="scalelab", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        resumes = sys.argv[1:2] in (["report"], ["measure"])
        click.echo("Interrupted." + " The same command resumes from the last finished experiment." * resumes, err=True)
        sys.exit(130)
    except (BadInput, RunFailed) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, BadInput) else 1)
