"""The command. cli.py adds --out and --json, and prints what it returns."""

from typing import Any

import click

from scalelab.harness.options import training_command


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--budget", "budget_s", default=300.0, show_default=True, metavar="SECONDS", help="Time by the clock.")
@click.option("--exact", is_flag=True, help="Allow only cures that keep the arithmetic.")
@click.option("--try", "tries", multiple=True, metavar='"ARGS"', help="Instead, time the command with these arguments.")
@click.option("--gpus", metavar="N", help="Tune it as rehearsed on this many GPUs.")
@click.option("--gpus-per-node", metavar="N", help="As in rehearse.")
@click.option("--intra", metavar="LINK", help="Tune it as rehearsed over this link within a node.")
@click.option("--inter", metavar="LINK", help="The same between nodes.")
@training_command
def tune(**given: Any) -> Any:
    """Write a patch that makes a training command faster, and prove it. Your files stay as they are.

    \b
    scalelab tune torchrun --nproc-per-node 2 train.py --lr 0.1
    scalelab tune --try "--batch-size 256" python train.py
    """
    from scalelab.tune.tuning import tune_script

    return tune_script(**given)
