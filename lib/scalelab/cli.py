"""The command line. Heavy modules are imported inside the commands, so that --help answers at once."""

import json
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click

from scalelab import __version__
from scalelab.errors import BadInput, RunFailed
from scalelab.report import NoJupyter, needs_jupyter
from scalelab.studies import PROFILES, QUESTIONS, check_name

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

    sessions = _sessions(studies, profile, pairs)
    with _output_folder(out):
        failures: dict[str, str] = {}
        _measure_all(sessions, out, fresh, store, failures)
    _finish(failures)


@cli.command(epilog=EPILOG)
@study_options
@click.option("--from", "source", type=FOLDER, help="Render the results in this folder, and measure nothing.")
@click.option("--out", type=FOLDER, default="results/report", show_default=True, help="Where the report goes.")
def report(
    studies: tuple[str, ...], profile: str | None, pairs: Pairs, fresh: bool, source: Path | None, out: Path
) -> None:
    """Measure studies and render their notebooks into HTML."""
    needs_jupyter()
    from scalelab.answers import KINDS, load_answer
    from scalelab.report.pages import publish, write_index

    if source and (profile or pairs or fresh):
        raise BadInput("--from measures nothing, so it does not go with --profile, -p or --fresh.")
    if source and not studies and (answers := [file for kind in KINDS if (file := source / f"{kind}.json").exists()]):
        for found in list(map(load_answer, answers)):
            with _output_folder(out):
                _answer(found, False, out)
        if not any((source / f"{study}.json").exists() for study in QUESTIONS):
            return
    stored = _stored(studies, source) if source else []
    sessions = [] if source else _sessions(studies, profile, pairs)
    failures: dict[str, str] = {}

    def render(result: Any) -> None:
        click.echo(f"{result.study}: {publish(result, out)}\n")
        write_index(out, failures)

    with _output_folder(out):
        for result in stored:
            with _failure_of(result.study, failures):
                render(result)
        if sessions:
            _measure_all(sessions, out, fresh, render, failures)
        write_index(out, failures)
    click.echo(f"Report: {out / 'index.html'}")
    _finish(failures)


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

    with nullcontext() if torchrun_rank()[0] else _output_folder(out):
        if diagnosis := diagnose_script(script, args, budget_s=budget, startup_s=startup, **more):
            _answer(diagnosis, as_json, out)


@cli.command()
@PAGE_OPTION
@JSON_OPTION
@click.argument("paths", nargs=-1, metavar="FILE_OR_DIR...")
def explain(paths: tuple[str, ...], out: Path | None, as_json: bool) -> None:
    """Explain NCCL logs, topologies, nccl-tests output, GPU logs, profiler traces and timing tables.

    Files are recognised by their content, and read together. A dash, or no file after a pipe, is standard input.
    """
    from scalelab.explanation import explain_files

    if not paths and sys.stdin.isatty():
        raise BadInput("Give a file or a folder, or pipe one in.")
    with _output_folder(out) if out else nullcontext():
        _answer(explain_files(paths or "-"), as_json, out)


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
    with _output_folder(out) if out else nullcontext():
        _answer(found, as_json, out)


def _answer(found: Any, as_json: bool, out: Path | None) -> None:
    """Print an answer, and then write its page, so that a page that fails loses nothing."""
    click.echo(json.dumps(found.as_dict(), indent=2) if as_json else str(found))
    try:
        if out:
            click.echo(f"\nReport: {found.report(out)}", err=as_json)
    except NoJupyter as reason:
        click.echo(f"\n{reason} Or render the result elsewhere, with `scalelab report --from {out}`.", err=True)


def _chosen(studies: tuple[str, ...]) -> list[str]:
    return [check_name(study) for study in dict.fromkeys(studies or QUESTIONS)]


def _sessions(studies: tuple[str, ...], profile: str | None, pairs: Pairs) -> list[Any]:
    chosen = _chosen(studies)
    from scalelab.studies.resume import open_sessions

    return open_sessions(chosen, profile or "quick", dict(pairs))


def _stored(studies: tuple[str, ...], source: Path) -> list[Any]:
    from scalelab.notebook import load_study

    files = {study: source / f"{study}.json" for study in _chosen(studies)}
    results = [load_study(file, study) for study, file in files.items() if studies or file.exists()]
    if not results:
        raise BadInput(f"{source} holds none of {', '.join(file.name for file in files.values())}.")
    return results


def _measure_all(
    sessions: list[Any], out: Path, fresh: bool, use: Callable[[Any], None], failures: dict[str, str]
) -> None:
    from scalelab.measure.launch import worker_pool
    from scalelab.studies.resume import forget_unfinished, measure_study

    forget = partial(forget_unfinished, [session.result.study for session in sessions], out)
    if fresh:
        forget()
    with worker_pool():
        for session in sessions:
            with _failure_of(session.result.study, failures):
                use(measure_study(session, out))
    if not failures:
        forget()


@contextmanager
def _failure_of(study: str, failures: dict[str, str]) -> Iterator[None]:
    """One failed study does not stop the others. Bad input does: they would all meet it."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        failures[study] = str(error) if isinstance(error, RunFailed) else traceback.format_exc()
        click.echo(f"{study} failed. {failures[study]}", err=True)


def _finish(failures: dict[str, str]) -> None:
    if failures:
        raise RunFailed(f"{', '.join(failures)} failed. The same command resumes from the last finished experiment.")


@contextmanager
def _output_folder(out: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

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
