"""The notes with which an experiment's samples say what measured them, and the checks of those notes."""

import ast
import json
import uuid
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from scalelab.report.notebooks import statements
from scalelab.results.format import Experiment
from scalelab.studies import inputs


class Cell(NamedTuple):
    body: Callable[[], Any]
    source: str
    options: dict[str, Any]


def notes(cell: Cell, variables: dict[str, str], used: dict[str, Experiment]) -> dict[str, str]:
    uses = {name: each.notes.get("id") for name, each in used.items()}
    rests_on = {"variables": variables, "modules": inputs.own_modules(), "experiments": uses}
    return {"source": cell.source, "id": uuid.uuid4().hex[:12], "inputs": json.dumps(rests_on)}


def _inputs(experiment: Experiment, kind: str) -> dict[str, Any]:
    return json.loads(experiment.notes.get("inputs", "{}")).get(kind, {})


def used(experiment: Experiment) -> list[str]:
    return list(_inputs(experiment, "experiments"))


def replaced(experiment: Experiment, others: dict[str, Experiment]) -> list[str]:
    """The experiments that it used, and that have been measured again since or are due to be."""
    return [
        name
        for name, then in _inputs(experiment, "experiments").items()
        if name not in others or others[name].notes.get("id") != then or replaced(others[name], others)
    ]


def _definitions(source: str) -> list[str]:
    """A cell's code up to its last function. Comments, and the views below that, measure nothing."""
    found = statements(source)
    while found and not isinstance(found[-1], ast.FunctionDef):
        found.pop()
    return list(map(ast.dump, found))


def _changed(experiment: Experiment, source: str, now: dict[str, str], ignored: Iterable[str]) -> list[str]:
    if not (experiment.notes.get("source") and source):
        return []
    then = _inputs(experiment, "variables") | _inputs(experiment, "modules")
    changed = [name for name in then if now.get(name, then[name]) != then[name] and name not in ignored]
    return ["its cell", *changed] if _definitions(experiment.notes["source"]) != _definitions(source) else changed


def edits(experiment: Experiment, cell: Cell, ignored: Iterable[str] = ()) -> list[str]:
    """What has changed in the notebook, and in the user's modules, since the experiment was measured."""
    now = inputs.own_modules(list(_inputs(experiment, "modules"))) | inputs.variables(cell.body)
    return _changed(experiment, cell.source, now, ignored)


def differences(a: Experiment, b: Experiment, ignored: Iterable[str]) -> list[str]:
    """The same between two stored runs."""
    return _changed(a, b.notes.get("source", ""), _inputs(b, "variables") | _inputs(b, "modules"), ignored)
