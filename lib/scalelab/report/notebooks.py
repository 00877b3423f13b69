"""Reads a notebook and sets its parameters. This needs no Jupyter."""

import ast
import copy
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from scalelab.errors import BadInput

Notebook = dict[str, Any]  # nbformat's JSON, with each source as one string
HEADING = re.compile(r"\s*#\s*parameters", re.IGNORECASE)  # how a running notebook knows its parameters cell
OPENING = re.compile(r"""(?m)^[^#\n]*\b(?:Study|open_study)\(\s*(?:["']([^"']+)["'])?""")
ALWAYS = ("profile", "stored", "rounds", "block_s", "timeout_s")


def read_notebook(path: Path) -> Notebook:
    try:
        notebook = json.loads(path.read_bytes())
        for each in notebook["cells"]:
            each["source"] = "".join(each["source"])
            each.setdefault("metadata", {})
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError):
        raise BadInput(f"{path} is not a Jupyter notebook of format 4, or is damaged.") from None
    return notebook


def new_cell(source: str) -> dict[str, Any]:
    return {"cell_type": "code", "metadata": {}, "source": source, "outputs": [], "execution_count": None}


def code_cells(notebook: Notebook) -> list[dict[str, Any]]:
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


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


def assignments(source: str) -> list[tuple[str, ast.expr | None]]:
    """The names that a cell sets, each with its value where it is set on its own."""
    found: list[tuple[str, ast.expr | None]] = []
    for line in (line for line in statements(source) if isinstance(line, ast.Assign | ast.AnnAssign)):
        targets = line.targets if isinstance(line, ast.Assign) else [line.target]
        names = [node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
        found += [(n.id, line.value if targets == [n] else None) for n in names if isinstance(n.ctx, ast.Store)]
    return [(name, value) for name, value in found if not name.startswith("_")]


def parameter_cells(notebook: Notebook) -> list[dict[str, Any]]:
    """Down to the study's own cell, those that are tagged or headed so, or that set what every study has."""
    found = []
    for cell in code_cells(notebook):
        tags, names = set(cell["metadata"].get("tags", [])), {name for name, _ in assignments(cell["source"])}
        if tags & {"parameters", "injected-parameters"} or HEADING.match(cell["source"]) or names & set(ALWAYS):
            found.append(cell)
        if OPENING.search(cell["source"]):
            break
    return found


def declared(notebook: Notebook) -> dict[str, Any]:
    """The parameters, with their values where those are written out."""
    found: dict[str, Any] = {}
    for name, value in (each for cell in parameter_cells(notebook) for each in assignments(cell["source"])):
        found[name] = None
        with suppress(ValueError, TypeError):
            found[name] = ast.literal_eval(value)  # type: ignore[arg-type]
    return found


def with_parameters(notebook: Notebook, values: Mapping[str, Any]) -> Notebook:
    """A copy whose own parameters cell holds these values, so that it can be edited and run like the original."""
    if not (cells := parameter_cells(notebook := copy.deepcopy(notebook))):
        notebook["cells"].insert(0, cell := new_cell(""))
        cells = [cell]
    placed = set()
    for cell in cells:
        text = cell["source"].encode()  # the parser counts bytes
        starts = [0, *(found.end() for found in re.finditer(b"\n", text))]
        for name, old in reversed(assignments(cell["source"])):
            if name in values and old and old.end_lineno and old.end_col_offset:
                start, end = starts[old.lineno - 1] + old.col_offset, starts[old.end_lineno - 1] + old.end_col_offset
                text = text[:start] + repr(values[name]).encode() + text[end:]
                placed.add(name)
        cell["source"] = ("" if HEADING.match(cell["source"]) else "# Parameters\n") + text.decode()
    cells[-1]["source"] += "".join(f"\n{name} = {value!r}" for name, value in values.items() if name not in placed)
    return notebook


def study_name(notebook: Notebook) -> str:
    """The name of the notebook's study, where it is written out."""
    return next((call[1] or "" for cell in code_cells(notebook) if (call := OPENING.search(cell["source"]))), "")
