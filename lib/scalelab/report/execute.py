"""Runs a study's notebook over a stored result, with papermill."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from scalelab.errors import RunFailed
from scalelab.results import paths

CELL_LIMIT_S = 600
TERMINAL_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class _OwnKernel(AsyncKernelManager):
    """Starts this Python, whatever the user has registered under the name python3."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])


def execute(study: str, folder: Path) -> Any:
    """The notebook with outputs from `folder`/STUDY.json, without the paths, times and warnings of this machine."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    try:
        notebook = papermill.execute_notebook(
            os.fspath(paths.NOTEBOOKS / f"{study}.ipynb"),
            None,
            parameters={"stored": f"{study}.json"},
            cwd=os.fspath(folder),
            progress_bar=False,
            execution_timeout=CELL_LIMIT_S,
            kernel_manager_class=_OwnKernel,
            extra_arguments=["--log-level=CRITICAL"],
        )
    except papermill.PapermillExecutionError as error:
        trace = TERMINAL_COLOURS.sub("", "\n".join(error.traceback))
        raise RunFailed(f"Its notebook stopped at cell {error.exec_count}:\n{trace}") from None
    notebook.metadata = nbformat.NotebookNode(kernelspec=notebook.metadata.kernelspec, language_info={"name": "python"})
    for cell in notebook.cells:
        cell.metadata = nbformat.NotebookNode(tags=cell.metadata.get("tags", []))
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook
