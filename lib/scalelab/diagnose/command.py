"""The command. cli.py adds --out and --json, and prints what it returns."""

from typing import Any

import click


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--workers", metavar="1,2", help="Worker counts.  [default: 1 and all GPUs, or 1,2 on a CPU]")
@click.option("--budget", "budget_s", default=120.0, show_default=True, metavar="SECONDS", help="Time, start-up aside.")
@click.option("--startup", "startup_s", metavar="SECONDS", help="Time for a first step.  [default: the budget, or 60]")
@click.option("--writable", multiple=True, metavar="DIRECTORY", help="A folder that the script may really change.")
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module, as in python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def diagnose(**given: Any) -> Any:
    """Say why an unmodified training script does not scale. Options go before SCRIPT."""
    from scalelab.diagnose.diagnosis import diagnose_script

    return diagnose_script(**given)
