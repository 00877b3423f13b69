"""The command. cli.py adds --out and --json, and prints what it returns."""

from typing import Any

import click

from scalelab.harness.options import training_command


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--workers", metavar="1,2", help="Worker counts.  [default: 1 and the command's own]")
@click.option("--budget", "budget_s", default=120.0, show_default=True, metavar="SECONDS", help="Time, start-up aside.")
@training_command
def diagnose(**given: Any) -> Any:
    """Say why a training command does not scale. Give it as you run it, after scalelab's own options.

    \b
    scalelab diagnose torchrun --nproc-per-node 2 train.py --lr 0.1
    """
    from scalelab.diagnose.diagnosis import diagnose_script

    return diagnose_script(**given)
