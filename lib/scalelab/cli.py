"""The command line. Each command imports what is heavy only when it runs, so that --help answers at once."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from scalelab import __version__
from scalelab.compare.command import compare
from scalelab.diagnose.command import diagnose
from scalelab.errors import BadInput, RunFailed
from scalelab.explain.command import explain
from scalelab.forecast.command import forecast
from scalelab.output import FOLDER, output_folder, print_answer
from scalelab.rehearse.command import rehearse
from scalelab.study_commands import measure, notebooks, report
from scalelab.tune.command import tune


@click.group(commands=[measure, report, notebooks], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def cli() -> None:
    """Find out by experiment why more GPUs, processes or threads made training slower."""


def _add_tool(
    command: Any, page_help: str = "Also write a page with plots here.", default_out: str | None = None
) -> None:
    """Give a tool's command --out and --json, and print the answer that it returns."""
    find_answer = command.callback

    def run(out: Path | None, as_json: bool, **given: Any) -> None:
        # Under torchrun or srun, only the first rank writes.
        rank = os.environ.get("RANK" if "TORCHELASTIC_RUN_ID" in os.environ else "SLURM_PROCID", "0")
        assists = command in (diagnose, tune) and rank != "0"
        if command is tune:
            given["out"] = out
        try:
            with output_folder(None if assists else out):
                answer = find_answer(**given)
                if answer:
                    print_answer(answer, out, as_json)
        except (BadInput, RunFailed) as error:
            for option in command.params:  # the library names an argument as `step_s`, and here it is --step-s
                error.args = (str(error).replace(f"`{option.name}`", option.opts[0]),)
            raise

    click.option("--out", type=FOLDER, default=default_out, show_default=True, help=page_help)(command)
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")(command)
    command.callback = run
    cli.add_command(command)


_add_tool(diagnose, "Where the report goes.", "results/diagnosis")
_add_tool(tune, "Where the patch and the report go.", "results/tuning")
_add_tool(rehearse, "Where the report goes.", "results/rehearsal")
_add_tool(explain)
_add_tool(forecast)
_add_tool(compare)


def main() -> None:
    # Where JupyterLab has installed it, jsonschema takes a second to import this, for a check that no notebook needs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    for name in ("SIGTERM", "SIGHUP"):  # clean up as after Ctrl-C, unless nohup said otherwise
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) == signal.SIG_DFL:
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
