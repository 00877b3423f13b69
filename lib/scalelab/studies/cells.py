"""Runs a notebook's cells in this process, with no Jupyter."""

import ast
import linecache
import sys
import traceback
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

from scalelab.errors import BadInput, RunFailed
from scalelab.report.notebooks import Notebook, plain_python
from scalelab.studies.digests import digest, own_modules
from scalelab.timing.pool import worker_pool


def new_namespace() -> dict[str, Any]:
    """What is defined under this name travels to workers whole, as it does from a kernel."""
    return {"__name__": "__main__", "In": [], "display": print}


def run_cell(source: str, namespace: dict[str, Any], only: list[ast.stmt] | None = None) -> None:
    """Run a cell, or only some of its statements."""
    code = plain_python(source)
    file = f"<cell {digest(source)}>"
    linecache.cache[file] = len(code), None, [f"{line}\n" for line in code.splitlines()], file
    namespace["In"].append(source)
    exec(compile(code if only is None else ast.Module(only, []), file, "exec"), namespace)


def run_cells(notebook: Notebook, folder: Path) -> None:
    namespace = new_namespace()
    imported = set(sys.modules)
    with chdir(folder), redirect_stdout(sys.stderr), worker_pool():
        try:
            for number, cell in enumerate(notebook.code_cells, 1):
                if plain_python(cell.source) != cell.source:
                    print(f"Code cell {number}: its lines with % or ! need Jupyter, and are left out.")
                run_cell(cell.source, namespace)
        except (BadInput, RunFailed):
            raise
        except Exception as error:
            trace = "".join(traceback.format_exception(error))
            from_cell = trace[max(0, trace.find('  File "<cell ')) :]
            raise RunFailed(f"Its notebook stopped at code cell {number}:\n{from_cell}") from None
        finally:  # the next notebook may have a model.py of its own
            for file in own_modules(sys.modules.keys() - imported):
                del sys.modules[file.removesuffix(".py")]
