"""Reads a notebook and sets its parameters. This needs no Jupyter, so `scalelab measure` can use it."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasPath, BaseModel, BeforeValidator, Field

from scalelab.errors import BadInput

HEADING = re.compile(r"\s*#\s*parameters", re.IGNORECASE)  # how a running notebook knows its parameters cell
OPENING = re.compile(r"""(?m)^[^#\n]*\b(?:Study|open_study)\(\s*(?:["']([^"']+)["'])?""")
ALWAYS = {"profile", "stored", "rounds", "block_s", "timeout_s"}  # the parameters of every study
KERNEL = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


class Action(BaseModel):
    """Something to change in the reader's job."""

    ids: list[str]  # of the findings that it answers
    what: str
    how: str
    commands: list[str] = []
    gain: float = 0  # the speed-up that was measured


class Summary(BaseModel):
    """What heads a page, and stands for it in the index. The page's notebook keeps it."""

    kind: str = "A notebook"
    title: str = ""
    answer: str = ""
    cautions: list[str] = []
    tool: bool = False  # a tool's page shows no code
    profile: str = ""
    mine: str = ""  # the reader's own model, if the study ran on that
    measured_at: str = ""
    machine: str = ""
    script: str = ""  # the reader's, if a tool ran one
    actions: list[Action] = []
    name: str = ""  # of the page and the result file
    notebook: str = ""  # the file's name
    digest: str = ""  # of the cells as scalelab wrote them


class CellMetadata(BaseModel):
    tags: list[str] = []


class Cell(BaseModel, extra="allow"):
    cell_type: str
    source: Annotated[str, BeforeValidator("".join)]
    metadata: CellMetadata = CellMetadata()
    outputs: list[dict[str, Any]] = []
    execution_count: int | None = None


class Notebook(BaseModel):
    cells: list[Cell]
    summary: Summary = Field(default=Summary(), validation_alias=AliasPath("metadata", "scalelab"))

    @property
    def code_cells(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.cell_type == "code"]

    @property
    def key_figure(self) -> dict[str, Any] | None:
        """The first picture of the cell that is tagged so, or else of any."""
        cells = sorted(self.cells, key=lambda cell: "key-figure" not in cell.metadata.tags)
        return next((each for cell in cells for each in cell.outputs if "image/png" in each.get("data", {})), None)

    def as_text(self) -> str:
        """In Jupyter's format, for the Python that runs scalelab."""
        cells = [
            {"metadata": {}, **cell.model_dump(exclude_unset=True), "id": f"cell-{number}"}
            for number, cell in enumerate(self.cells)
        ]
        metadata = KERNEL | {"scalelab": self.summary.model_dump()}
        whole = {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}
        return json.dumps(whole, indent=1, ensure_ascii=False) + "\n"


def read_notebook(path: Path) -> Notebook:
    try:
        return Notebook.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError):
        raise BadInput(f"{path} is not a Jupyter notebook of format 4, or is damaged.") from None


def new_cell(source: str) -> Cell:
    return Cell(cell_type="code", source=source, outputs=[], execution_count=None)


def plain_python(source: str) -> str:
    """A cell without IPython's magics and shell commands. What %time would time stays."""
    with suppress(SyntaxError):
        ast.parse(source)
        return source
    if re.match(r"\s*%%(?!time\b|capture)", source):
        return ""
    return re.sub(r"(?m)^( *)(?:\w+ *= *)?[%!](?:.*\\\n)*.*", r"\1pass", re.sub(r"(?m)^( *)%time +", r"\1", source))


def statements(source: str) -> list[ast.stmt]:
    with suppress(SyntaxError, ValueError):  # running the cell will say so
        return ast.parse(plain_python(source)).body
    return []


def assignments(source: str) -> dict[str, Any]:
    """The names that a cell sets, each with the syntax tree of its value where it is set on its own."""
    values = {}
    for line in statements(source):
        if isinstance(line, ast.Assign | ast.AnnAssign):
            targets = line.targets if isinstance(line, ast.Assign) else [line.target]
            for node in (node for target in targets for node in ast.walk(target)):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id[0] != "_":
                    values[node.id] = line.value if targets == [node] else None
    return values


def parameter_cells(notebook: Notebook) -> list[Cell]:
    """Down to the study's own cell, those that are tagged or headed so, or that set what every study has."""
    cells = []
    for cell in notebook.code_cells:
        tagged = {"parameters", "injected-parameters"}.intersection(cell.metadata.tags)
        if tagged or HEADING.match(cell.source) or ALWAYS.intersection(assignments(cell.source)):
            cells.append(cell)
        if OPENING.search(cell.source):
            break
    return cells


def declared(notebook: Notebook) -> dict[str, Any]:
    """The parameters, with their values where those are written out."""
    values: dict[str, Any] = {}
    for cell in parameter_cells(notebook):
        for name, tree in assignments(cell.source).items():
            values[name] = None
            with suppress(ValueError, TypeError):
                values[name] = ast.literal_eval(tree)
    return values


def _with_value(source: str, name: str, value: object) -> str:
    old = assignments(source).get(name)
    if not old:
        return f"{source}\n{name} = {value!r}"
    lines = source.encode().splitlines(keepends=True)  # the parser counts bytes
    start = lines[old.lineno - 1][: old.col_offset]
    end = lines[old.end_lineno - 1][old.end_col_offset :]
    lines[old.lineno - 1 : old.end_lineno] = [start, repr(value).encode(), end]
    return b"".join(lines).decode()


def with_parameters(notebook: Notebook, values: Mapping[str, Any]) -> Notebook:
    """A copy whose own parameters cell holds these values, so that it can be edited and run like the original.

    papermill would set them in a further cell, too late for a parameter that is worked out from another.
    """
    notebook = notebook.model_copy(deep=True)
    if not parameter_cells(notebook):
        notebook.cells.insert(0, new_cell("# Parameters"))
    cells = parameter_cells(notebook)
    for name, value in values.items():
        for cell in [cell for cell in cells if name in assignments(cell.source)] or cells[-1:]:
            cell.source = _with_value(cell.source, name, value)
    for cell in cells:
        if not HEADING.match(cell.source):
            cell.source = f"# Parameters\n{cell.source}"
    return notebook


def study_name(notebook: Notebook) -> str | None:
    """The name of the notebook's study, where it is written out."""
    call = OPENING.search("\n".join(cell.source for cell in notebook.code_cells))
    return call[1] if call else None
