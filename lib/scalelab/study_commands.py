"""The studies' commands: measure, report and notebooks. Each imports what is heavy only when it runs."""

import ast
import os
import shlex
import shutil
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from scalelab import load_answer
from scalelab.errors import BadInput, Lacking, RunFailed
from scalelab.output import FOLDER, output_folder, print_answer
from scalelab.report import needs_jupyter
from scalelab.results.paths import NOTEBOOKS, REFERENCE, STUDIES, expanded, located

if TYPE_CHECKING:
    from scalelab.studies.runs import NotebookTask

EPILOG = (
    f"\b\nStudies: {', '.join(STUDIES)}. Without one, all of them.\nEach notebook's first cell lists its parameters."
)
REFERENCE_REPORT = Path("results/gpu")
WORDS = {"true": True, "false": False, "none": None, "null": None}


def study_command(callback: Callable[..., None]) -> click.Command:
    options = [
        click.Argument(["studies"], nargs=-1, metavar="[STUDY | NOTEBOOK.ipynb]..."),
        click.Option(
            ["--profile"], type=click.Choice(["smoke", "quick", "full"]), help="How much to measure.  [default: quick]"
        ),
        click.Option(
            ["-p", "pairs"], nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter. A list is 1,2,4."
        ),
        click.Option(["--fresh"], is_flag=True, help="Measure everything again instead of resuming a stopped run."),
    ]
    return click.command(params=options, epilog=EPILOG)(callback)


@study_command
@click.option("--out", type=FOLDER, default="results/measured", show_default=True, help="Where the results go.")
def measure(studies: tuple[str, ...], out: Path, **options: Any) -> None:
    """Measure studies or your own notebooks into STUDY.json files. Needs no Jupyter."""
    _run_all(_to_measure(studies, **options), out, page=False, named=bool(studies))


@study_command
@click.option(
    "--from",
    "source",
    type=FOLDER,
    help="Render the results in this folder and those in it, and measure nothing. “reference” is the stored GPU runs.",
)
@click.option("--out", type=FOLDER, help="Where it goes.  [default: results/report, or results/gpu for the reference]")
def report(studies: tuple[str, ...], source: Path | None, out: Path | None, **options: Any) -> None:
    """Run studies or your own notebooks, and render them into HTML."""
    needs_jupyter("" if source else " Or store the results with “scalelab measure”, and render them elsewhere.")
    if source and any(options.values()):
        raise BadInput("--from measures nothing, so it does not go with --profile, -p or --fresh.")
    source = source and located(source)
    out = out or (REFERENCE_REPORT if source == REFERENCE else Path("results/report"))
    tasks, answers = _to_render(studies, source, out) if source else (_to_measure(studies, **options), [])
    if answers:
        from scalelab.report.pages import write_index

        with output_folder(out):
            index = write_index(out, {})  # so that each page links to it, and adds itself
            for answer in answers:
                print_answer(answer, out)
        if not tasks:
            click.echo(f"Index: {index}")
    if tasks:
        _run_all(tasks, out, page=True, named=bool(studies))


@click.command()
@click.argument("folder", type=FOLDER, default="scalelab-notebooks")
def notebooks(folder: Path) -> None:
    """Copy the notebooks into a folder, to edit. No file is overwritten."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for shipped in sorted(NOTEBOOKS.glob("*.ipynb")):
            copy = folder / shipped.name
            if not os.path.lexists(copy):
                click.echo(shutil.copyfile(shipped, copy))
            elif not (copy.is_file() and copy.read_bytes() == shipped.read_bytes()):
                click.echo(f"{copy} differs from the shipped one, and was kept.")
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}.") from None
    install = "" if find_spec("jupyterlab") else "pip install jupyterlab && "
    click.echo(f"Open them with: {install}jupyter lab {shlex.quote(str(folder))}")


def _task(given: str) -> "NotebookTask":
    from scalelab.studies.runs import task_of_file

    if given in STUDIES:
        return task_of_file(NOTEBOOKS / f"{given}.ipynb")
    if given.lower().endswith(".ipynb"):
        return task_of_file(expanded(given))
    raise BadInput(f"There is no study called {given!r}. Give a notebook's .ipynb file, or {', '.join(STUDIES)}.")


def _to_measure(studies: tuple[str, ...], profile: str | None, pairs: Any, fresh: bool) -> "list[NotebookTask]":
    """A parameter goes to each notebook that has it. Those of the shipped studies are checked before any runs."""
    from scalelab.report.notebooks import declared
    from scalelab.results.arguments import refuse_unknown
    from scalelab.studies.parameters import COMMON
    from scalelab.studies.shipped import open_study

    tasks = [_task(each) for each in dict.fromkeys(studies or STUDIES)]
    given = dict(pairs) | ({"profile": profile} if profile else {})
    known = [name for task in tasks for name in COMMON | declared(task.notebook)]
    refuse_unknown(given, sorted(known), " or ".join(task.name for task in tasks))
    if "stored" in given:
        raise BadInput("To show a stored result, give its folder to “scalelab report --from”.")
    for task in tasks:
        task.fresh = fresh
        saved = dict.fromkeys(COMMON) | declared(task.notebook)
        for name in given.keys() & saved:
            text = given[name]
            is_path = os.path.lexists(text) and (name == "data" or not text.replace("-", "_").isidentifier())
            # The notebook runs in its own folder, so a path that was typed here must say where it starts.
            moved = is_path and task.folder != Path.cwd() and isinstance(saved[name], str | None)
            task.values[name] = os.path.realpath(text) if moved else _typed(name, text, saved[name])
        if pairs and task.home == NOTEBOOKS and task.name in STUDIES:
            with suppress(Lacking):  # running it says so
                open_study(task.name, task.values)
    return tasks


def _typed(name: str, text: str, saved: Any) -> Any:
    """What -p gives, as the kind of value that the notebook has saved there."""
    if isinstance(saved, str):
        return text
    value: Any = WORDS.get(text.lower(), text)
    with suppress(ValueError, SyntaxError):
        value = ast.literal_eval(text)
    if isinstance(saved, list | tuple) and not isinstance(value, list | tuple | None):
        first = saved[0] if saved else None
        items = text.strip("[]() ").split("," if "," in text or isinstance(first, str) else None)
        return [_typed(name, item, first) for item in map(str.strip, items) if item]
    if isinstance(saved, int | float) and not isinstance(value, int | float | None):
        raise BadInput(
            f"{name} cannot be {text!r}: it is {'true or false' if isinstance(saved, bool) else 'a number'}."
        )
    return list(value) if isinstance(value, tuple) else value


def _stored_within(source: Path, out: Path) -> dict[str, Path]:
    """Also one level down. There a tool's own folder wins, then one that is not the report's, and then the newest."""
    from scalelab.results.format import stored_in

    folders = {each.resolve() for each in source.glob("[!.]*/")} - {REFERENCE, REFERENCE_REPORT.resolve()}
    files = [file for folder in folders for file in stored_in(folder).values()]
    files.sort(key=lambda file: (file.parent.name == file.stem, file.parent != out.resolve(), file.stat().st_mtime))
    own = stored_in(source)
    below = {file.stem: file for file in files if file.stem not in own}
    for file in below.values():
        click.echo(f"Using {file.parent.name}/{file.name}", err=True)
    return own | below


def _to_render(studies: tuple[str, ...], source: Path, out: Path) -> "tuple[list[NotebookTask], list[Any]]":
    """The studies and the tools' answers that are stored in a folder."""
    from scalelab.results.format import ANSWERS, in_order, load_study
    from scalelab.studies.runs import task_of_result

    files = _stored_within(source, out)
    if not files:
        raise BadInput(f"{source} holds none of scalelab's result files, which are named STUDY.json.")
    names = dict.fromkeys(studies or in_order(sorted(files)))
    tasks = [
        task_of_result(load_study(files.get(name, source), name)) if name in [*files, *STUDIES] else _task(name)
        for name in names
        if name not in ANSWERS
    ]
    for task in tasks:
        task.stored = files[task.name].parent if task.name in files else source
    return tasks, [load_answer(files.get(name, source / f"{name}.json")) for name in names if name in ANSWERS]


def _run_all(tasks: "list[NotebookTask]", out: Path, page: bool, named: bool) -> None:
    """One failed study does not stop the others. Bad input does: they would all meet it."""
    from scalelab.results.run import inside_a_run
    from scalelab.studies.runs import forget_unfinished

    names = [task.name for task in tasks]
    if len(names) > len(set(names)):
        raise BadInput(f"Two of these notebooks share a study's name ({', '.join(names)}), and so their output files.")
    if inside_a_run(out):
        return
    failures = {}
    with output_folder(out), ExitStack() as open_kernel:
        if page:
            from scalelab.report.execute import Kernel

            kernel = open_kernel.enter_context(closing(Kernel()))
        forget_unfinished([task for task in tasks if task.fresh], out)
        for task in tasks:
            try:
                click.echo(task.report(out, kernel) if page else task.measure(out))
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
            forget_unfinished(tasks, out)
    if page:
        click.echo(f"Report: {index}")
    if failures:
        raise RunFailed(f"{', '.join(failures)} failed. The same command resumes from the last finished experiment.")
