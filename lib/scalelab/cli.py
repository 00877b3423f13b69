"""The command line. Heavy modules are imported inside the commands, so that --help answers at once."""

import ast
import json
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from scalelab import __version__
from scalelab.compare.command import compare
from scalelab.diagnose.command import diagnose
from scalelab.errors import BadInput, Lacking, RunFailed
from scalelab.explain.command import explain
from scalelab.forecast.command import forecast
from scalelab.report import NoJupyter, needs_jupyter
from scalelab.results import paths
from scalelab.results.paths import STUDIES
from scalelab.tune.command import tune

FOLDER = click.Path(file_okay=False, path_type=Path)
EPILOG = (
    f"\b\nStudies: {', '.join(STUDIES)}. Without one, all of them.\nEach notebook's first cell lists its parameters."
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
        click.option(
            "--profile", type=click.Choice(["smoke", "quick", "full"]), help="How much to measure.  [default: quick]"
        ),
        click.argument("studies", nargs=-1, metavar="[STUDY | NOTEBOOK.ipynb]..."),
    ]:
        command = option(command)
    return command


@cli.command(epilog=EPILOG)
@study_options
@click.option("--out", type=FOLDER, default="results/measured", show_default=True, help="Where the results go.")
def measure(studies: tuple[str, ...], profile: str | None, pairs: Pairs, fresh: bool, out: Path) -> None:
    """Measure studies or your own notebooks into STUDY.json files. Needs no Jupyter."""
    _run_all(_to_measure(studies, profile, pairs), out, page=False, fresh=fresh, named=bool(studies))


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
    """Run studies or your own notebooks, and render them into HTML."""
    needs_jupyter("" if source else " Or store the results with “scalelab measure”, and render them elsewhere.")
    if source and (profile or pairs or fresh):
        raise BadInput("--from measures nothing, so it does not go with --profile, -p or --fresh.")
    out = out or Path("results", "gpu" if source and paths.located(source) == paths.REFERENCE else "report")
    tasks, answers = (
        _to_render(studies, paths.located(source)) if source else (_to_measure(studies, profile, pairs), [])
    )
    for found in answers:
        with _output_folder(out):
            _answer(found, False, out)
    if tasks:
        _run_all(tasks, out, page=True, fresh=fresh, named=bool(studies))


def _task(given: str) -> Any:
    from scalelab.studies.runs import task_of_file

    if given not in STUDIES and not given.lower().endswith(".ipynb"):
        raise BadInput(f"There is no study called {given!r}. Give a notebook's .ipynb file, or {', '.join(STUDIES)}.")
    return task_of_file(paths.NOTEBOOKS / f"{given}.ipynb" if given in STUDIES else paths.expanded(given))


def _to_measure(studies: tuple[str, ...], profile: str | None, pairs: Pairs) -> list[Any]:
    """A parameter goes to each notebook that has it. Those of the shipped studies are checked before any runs."""
    from scalelab.report.notebooks import declared
    from scalelab.results.arguments import refuse_unknown
    from scalelab.studies.cells import open_study
    from scalelab.studies.parameters import COMMON, checked

    tasks = [_task(each) for each in dict.fromkeys(studies or STUDIES)]
    given = dict(pairs) | ({"profile": profile} if profile else {})
    known = [dict.fromkeys(COMMON) | declared(task.notebook) for task in tasks]
    refuse_unknown(given, sorted(set().union(*known)), " or ".join(task.name for task in tasks))
    if "stored" in given:
        raise BadInput("To show a stored result, give its folder to “scalelab report --from”.")
    for task, own in zip(tasks, known, strict=True):
        for name in given.keys() & own.keys():
            # The notebook runs in its own folder, so a path that was typed here must say where it starts.
            is_path = os.path.lexists(text := given[name]) and (
                name == "data" or not text.replace("-", "_").isidentifier()
            )
            moved = is_path and task.folder != Path.cwd() and isinstance(own[name], str | None)
            task.values[name] = str(Path(text).resolve()) if moved else _typed(name, text, own[name])
        checked({name: value for name, value in task.values.items() if value is not None}, COMMON, task.name)
        if pairs and task.home == paths.NOTEBOOKS and task.name in STUDIES:
            with suppress(Lacking):  # running it says so
                open_study(task.name, task.values)
    return tasks


def _typed(name: str, text: str, default: Any) -> Any:
    """What -p gives, as the kind of value that the notebook has there."""
    if isinstance(default, str):
        return text
    value: Any = {"true": True, "false": False, "none": None, "null": None}.get(text.strip().lower(), text)
    with suppress(ValueError, SyntaxError):
        value = ast.literal_eval(text.strip())
    if isinstance(default, list | tuple) and value is not None and not isinstance(value, list | tuple):
        items = text.strip("[]() ").split("," if "," in text or isinstance([*default, ""][0], str) else None)
        value = [_typed(name, item.strip(), [*default, None][0]) for item in items if item.strip()]
    if isinstance(default, int | float) and not isinstance(value, int | float | None):
        raise BadInput(
            f"{name} cannot be {text!r}: it is {'true or false' if isinstance(default, bool) else 'a number'}."
        )
    return list(value) if isinstance(value, tuple) else value


def _to_render(studies: tuple[str, ...], source: Path) -> tuple[list[Any], list[Any]]:
    """The studies and the tools' answers that are stored in a folder."""
    from scalelab import load_answer
    from scalelab.results.format import ANSWERS, in_order, load_result, stored_in
    from scalelab.studies.runs import task_of_result
    from scalelab.studies.study import load_study

    files, tasks, answers = stored_in(source), [], []
    if not files:
        raise BadInput(f"{source} holds none of scalelab's result files, which are named STUDY.json.")
    for each in dict.fromkeys(studies or in_order(files)):
        if each in ANSWERS:
            answers.append(load_answer(source / f"{each}.json"))
        else:
            task = task_of_result(load_study(files[each], each)) if each in files else _task(each)
            if each in STUDIES:
                load_result(source / f"{each}.json")
            tasks.append(task._replace(stored=files.get(task.name, source)))
    return tasks, answers


def _run_all(tasks: list[Any], out: Path, page: bool, fresh: bool, named: bool) -> None:
    """One failed study does not stop the others. Bad input does: they would all meet it."""
    from scalelab.results.run import inside_a_run
    from scalelab.studies.runs import run_task

    if len(names := [task.name for task in tasks]) > len(set(names)):
        raise BadInput(f"Two of these notebooks share a study's name ({', '.join(names)}), and so their output files.")
    if inside_a_run(out):
        return
    failures, done = dict[str, str](), []
    with _output_folder(out):
        if fresh:
            _forget_unfinished(names, out)
        for task in tasks:
            try:
                name, said = run_task(task, out, page, fresh)
                done += [] if task.stored else [name]
                click.echo(said)
            except Lacking as reason:
                if named:
                    raise
                click.echo(f"Left out: {reason}", err=True)
            except RunFailed as failure:
                failures[task.name] = str(failure)
                click.echo(f"{task.name} failed. {failure}", err=True)
            if page:
                from scalelab.report.pages import write_index

                index = write_index(out, failures)
        if not failures:
            _forget_unfinished(done, out)
    if page:
        click.echo(f"Report: {index or out}")
    if failures:
        raise RunFailed(f"{', '.join(failures)} failed. The same command resumes from the last finished experiment.")


def _forget_unfinished(studies: list[str], out: Path) -> None:
    from scalelab.studies.runs import UNFINISHED

    for checkpoint in (out / UNFINISHED).glob("*.json"):
        if checkpoint.stem.rpartition(".")[0] in studies:
            checkpoint.unlink()
    with suppress(OSError):  # other studies still have theirs
        (out / UNFINISHED).rmdir()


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
        # Under torchrun or srun, only the first rank writes.
        rank = os.environ.get("RANK" if "TORCHELASTIC_RUN_ID" in os.environ else "SLURM_PROCID", "0")
        assists = command in (diagnose, tune) and rank != "0"
        try:
            with _output_folder(None if assists else out):
                if found := find(**given | ({"out": out} if command is tune else {})):
                    _answer(found, as_json, out)
        except (BadInput, RunFailed) as error:
            raise (BadInput if isinstance(error, BadInput) else RunFailed)(_with_flags(str(error), command)) from None

    at = next((at for at, each in enumerate(command.params) if "-m" in each.opts), len(command.params))
    command.params[at:at] = [
        click.Option(["--out"], type=FOLDER, default=default_out, show_default=True, help=page_help),
        click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object instead of text."),
    ]
    command.callback = run
    cli.add_command(command)


_add_tool(diagnose, "Where the report goes.", "results/diagnosis")
_add_tool(tune, "Where the patch and the report go.", "results/tuning")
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
        hint = " The same command resumes from the last finished experiment." if resumes else ""
        click.echo(f"Interrupted.{hint}", err=True)
        sys.exit(130)
    except (BadInput, RunFailed) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, BadInput) else 1)
