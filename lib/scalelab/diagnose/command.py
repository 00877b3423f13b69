"""The command. cli.py adds --out and --json, and prints what it returns."""

from collections.abc import Callable
from typing import Any

import click


def training_command(callback: Callable[..., Any]) -> Callable[..., Any]:
    """The user's command and how to run it, as `tune` takes them too."""
    options = [
        click.option(
            "--startup", "startup_s", metavar="SECONDS", help="Time for a first step.  [default: the budget, or 60]"
        ),
        click.option(
            "--writable", multiple=True, metavar="PATH", help="A folder or file that the script may really change."
        ),
        click.option(
            "--allow-host", "allow_hosts", multiple=True, metavar="HOST", help="A server that it may really reach."
        ),
        click.option("--unguarded", is_flag=True, help="Run even where the kernel cannot guard files and servers."),
        click.option("-m", "module", is_flag=True, help="COMMAND is a module, as in python -m."),
        click.argument("script", metavar="COMMAND"),
        click.argument("args", nargs=-1, type=click.UNPROCESSED),
    ]
    for option in reversed(options):
        callback = option(callback)
    return callback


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
