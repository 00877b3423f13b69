"""Runs a notebook with papermill."""

import logging
import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbconvert.filters import strip_ansi
from zmq.asyncio import Context

from scalelab.errors import BadInput, Lacking, RunFailed
from scalelab.report.notebooks import Notebook, new_cell
from scalelab.results.run import RUN

OWN_ERRORS = {"BadInput": BadInput, "NotMeasured": BadInput, "Lacking": Lacking, "RunFailed": RunFailed}
# With its cache of outputs, a reset would search all of torch's objects for garbage.
ANEW = """import os; os.environ[{name!r}] = {value!r}
get_ipython().displayhook.do_full_cache = False
get_ipython().reset()"""


class Kernel(AsyncKernelManager):
    """Starts this Python, whatever the user has registered under the name python3."""

    def __init__(self) -> None:
        # A context of its own would end with the first kernel, and a failed notebook's is replaced for the next.
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), context=Context.instance())
        self._clients = ExitStack()

    def client(self, **options: Any) -> Any:
        self._clients.close()
        client = super().client(**options)
        self._clients.callback(client.stop_channels)
        return client

    def close(self) -> None:
        self._clients.close()
        if self.has_kernel:
            run_sync(self.shutdown_kernel)()


def execute(notebook: Notebook, folder: Path, kernel: Kernel | None = None) -> Notebook:
    """The notebook with new outputs, run in `folder`. Progress and warnings go to the terminal, and are not kept.

    A kernel that has run another notebook forgets its variables, and keeps its imports and its workers.
    """
    if not kernel:
        with closing(Kernel()) as own:
            return execute(notebook, folder, own)
    logging.getLogger("papermill").setLevel("ERROR")
    anew = [new_cell(ANEW.format(name=RUN, value=os.environ.get(RUN, "[]")))] if kernel.has_kernel else []
    try:
        executed = papermill.execute_notebook(
            nbformat.reads(Notebook(cells=anew + notebook.cells).as_text(), 4),
            None,
            cwd=folder,
            progress_bar=False,
            stderr_file=sys.stderr,
            start_timeout=300,
            km=kernel,
            extra_arguments=["--log-level=CRITICAL"],
        )
    except papermill.PapermillExecutionError as error:
        kernel.close()
        if error.ename in OWN_ERRORS:
            raise OWN_ERRORS[error.ename](error.evalue) from None
        trace = strip_ansi("\n".join(error.traceback))
        number = sum(cell.cell_type == "code" for cell in notebook.cells[: error.cell_index - len(anew) + 1])
        raise RunFailed(f"Its notebook stopped at code cell {number}:\n{trace}") from None
    notebook = Notebook(cells=executed.cells[len(anew) :])
    for number, cell in enumerate(notebook.code_cells, 1):
        sent, cell.outputs = cell.outputs, []
        for output in sent:  # one printed line may come in pieces. coalesce_streams would part captions from figures
            if cell.outputs and output.get("name") == cell.outputs[-1].get("name") == "stdout":
                cell.outputs[-1]["text"] += output["text"]
            elif output.get("name") != "stderr":
                cell.outputs.append(output)
        cell.execution_count = number
    return notebook
