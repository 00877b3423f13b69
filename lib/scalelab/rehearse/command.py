"""The command. cli.py adds --out and --json, and prints what it returns."""

from typing import Any

import click

from scalelab.harness.options import training_command


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--gpus", metavar="2,8,64", help="The counts to rehearse.  [default: the command's own]")
@click.option("--gpus-per-node", metavar="N", help="[default: 8, or that of a command with several nodes]")
@click.option("--intra", multiple=True, metavar="LINK", help="Within a node.  [default: nvlink-h100]")
@click.option("--inter", multiple=True, metavar="LINK", help="Between nodes.  [default: ib-8x400g]")
@click.option("--cores-per-gpu", metavar="N", help="The CPU cores that each GPU would have.  [default: all here]")
@click.option("--price", metavar="PER_GPU_HOUR", help="Also give what samples and an epoch cost.")
@click.option("--try", "tries", multiple=True, metavar='"ARGS"', help="Also rehearse the command with these arguments.")
@click.option("--budget", "budget_s", default=300.0, show_default=True, metavar="SECONDS", help="Time, start-up aside.")
@training_command
def rehearse(**given: Any) -> Any:
    """Run a training command as if on more GPUs, on one GPU or a CPU. Your files stay as they are.

    LINK is a preset (nvlink-a100, pcie4, ib-200g, ethernet-25g), GB/s, nccl-tests output or interconnect.json.

    \b
    scalelab rehearse --gpus 8,64 --inter ethernet-100g torchrun --nproc-per-node 8 train.py
    """
    from scalelab.rehearse.rehearsal import rehearse_script

    return rehearse_script(**given)
