"""The command-line options of every tool that runs the user's command."""

from collections.abc import Callable
from typing import Any

import click

OPTIONS = [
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


def training_command(callback: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(OPTIONS):
        callback = option(callback)
    return callback
