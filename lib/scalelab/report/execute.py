"""Runs a notebook with papermill."""

import logging
import sys
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbconvert.filters import strip_ansi

from scalelab.errors import BadInput, Lacking, RunFailed
from scalelab.report.notebooks import Notebook

OWN_ERRORS = {"BadInput": BadInput, "NotMeasured": BadInput, "Lacking": Lacking, "RunFailed": RunFailed}


class _OwnKernel(AsyncKernelManager):
    """Starts this Python, whatever the user has registered under the name python3."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])


def execute(notebook: Notebook, folder: Path) -> Notebook:
    """The notebook with new outputs, run in `folder`. Progress and warnings go to the terminal, and are not kept."""
    logging.getLogger("papermill").setLevel("ERROR")
    try:
        executed = papermill.execute_notebook(
            nbformat.reads(notebook.as_text(), 4),
            None,
            cwd=folder,
            progress_bar=False,
            stderr_file=sys.stderr,
            start_timeout=300,
            kernel_manager_class=_OwnKernel,
            extra_arguments=["--log-level=CRITICAL"],
        )
    except papermill.PapermillExecutionError as error:
        if error.ename in OWN_ERRORS:
            raise OWN_ERRORS[error.ename](error.evalue) from None
        trace = strip_ansi("\n".join(error.traceback))
        raise RunFailed(f"Its notebook stopped at code cell {error.exec_count}:\n{trace}") from None
    notebook = Notebook(cells=executed.cells)
    for cell in notebook.code_cells:
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook
