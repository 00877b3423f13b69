"""The command. cli.py adds --out and --json, and prints what it returns."""

from typing import Any

import click


@click.command()
@click.option("--step-s", type=float, help="One worker's step time.")
@click.option("--worker-batch", type=float, help="Its samples in a step.")
@click.option("--grad-mb", type=float, help="The gradients' size: 4 MB for a million float32 weights.")
@click.option("--diagnosis", metavar="PATH", help="Take those three from a result of `scalelab diagnose`.")
@click.option("--gpus-per-node", default=8, show_default=True)
@click.option("--node-samples-per-s", type=float, help="One full node's measured rate, which shows its data loading.")
@click.option(
    "--intra",
    "--intra-gbytes-s",
    "intra",
    metavar="LINK",
    help="Within a node: bus bandwidth in GB/s, a preset (nvlink-a100), nccl-tests output or interconnect.json.",
)
@click.option(
    "--inter",
    "--inter-gbytes-s",
    "inter",
    metavar="LINK",
    help="The same between nodes, such as 12.5 for 100 Gb/s, ib-100g or ethernet-25g.",
)
@click.option("--overlap", default=0.0, show_default=True, help="The share of a step that can hide the all-reduce.")
@click.option("--workers", metavar="4,8,16", help="Worker counts.  [default: 2 to 1,024]")
@click.option("--global-batch", type=float, help="Scale strongly, splitting this batch. Needs a curve.")
@click.option("--curve", metavar="8:0.05,32:0.07", help="One worker's measured step time by batch, or batch-lr.json.")
@click.option("--critical-batch", metavar="N", help="Also forecast time to accuracy. A number, or batch-lr.json.")
@click.option("--fewest-steps", type=float, help="Steps to accuracy at a very large batch.")
def forecast(**given: Any) -> Any:
    """Model throughput and efficiency on more GPUs."""
    from scalelab.forecast.forecast import forecast_scaling

    return forecast_scaling(**given)
