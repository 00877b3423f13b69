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

from scalelab import __version__
from scalelab.compare.command import compare
from scalelab.diagnose.command import diagnose
from scalelab.errors import BadInput, RunFailed
from scalelab.explain.command import explain
from scalelab.forecast.command import forecast
from scalelab.report import NoJupyter, needs_jupyter
from scalelab.results import paths
from scalelab.studies import runs
from scalelab.studies.catalog import PROFILES, QUESTIONS

FOLDER = click.Path(file_okay=False, path_type=Path)
EPILOG = (
    f"\b\nStudies: {', '.join(QUESTIONS)}. Without one, all of them.\nEach notebook's first cell lists its parameters."
)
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
    from scalelab.results.format import save_result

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
    from scalelab import load_answer
    from scalelab.report.pages import publish, write_index
    from scalelab.results.format import ANSWERS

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


def _add_tool(command: click.Command, page_help: str, default_out: str | None = None) -> None:
    """Give a tool's command --out and --json, and print the answer that it returns."""
    find: Any = command.callback

    def run(out: Path | None, as_json: bool, **given: Any) -> None:
        # Under torchrun, only a diagnosis's first rank writes.
        assists = command is diagnose and "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0"
        try:
            with _output_folder(None if assists else out):
                if found := find(**given):
                    _answer(found, as_json, out)
        except BadInput as error:
            raise BadInput(_with_flags(str(error), command)) from None

    at = next((at for at, each in enumerate(command.params) if "-m" in each.opts), len(command.params))
    command.params[at:at] = [
        click.Option(["--out"], type=FOLDER, default=default_out, show_default=True, help=page_help),
        click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object instead of text."),
    ]
    command.callback = run
    cli.add_command(command)


_add_tool(diagnose, "Where the report goes.", "results/diagnosis")
for _tool in (explain, forecast, compare):
    _add_tool(_tool, "Also write a page with plots into this folder.")


def _with_flags(message: str, command: click.Command) -> str:
    """The library's messages name an argument as `step_s`. Here it is --step-s."""
    for option in command.params:
        message = message.replace(f"`{option.name}`", option.opts[0])
    return message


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
