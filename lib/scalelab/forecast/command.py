"""The command. cli.py adds --out and --json, and prints what it returns."""

from typing import Any

import click

from scalelab.errors import BadInput


@click.command()
@click.option("--step-s", type=float, help="One worker's step time.")
@click.option("--worker-batch", type=float, help="Its samples in a step.")
@click.option("--grad-mb", type=float, help="The gradients' size: 4 MB for a million float32 weights.")
@click.option("--diagnosis", metavar="PATH", help="Take those three from a result of `scalelab diagnose`.")
@click.option("--gpus-per-node", default=8, show_default=True)
@click.option("--node-samples-per-s", type=float, help="One full node's measured rate, which shows its data loading.")
@click.option("--intra-gbytes-s", type=float, help="Bus bandwidth within a node.")
@click.option("--inter-gbytes-s", type=float, help="Bus bandwidth between nodes: 12.5 for 100 Gb/s.")
@click.option("--intra", metavar="LINK", help="GB/s, a preset (nvlink-a100), nccl-tests output or interconnect.json.")
@click.option("--inter", metavar="LINK", help="The same between nodes, such as ib-100g or ethernet-25g.")
@click.option("--overlap", type=float, help="The share of a step that can hide the all-reduce.  [default: 0]")
@click.option("--workers", metavar="4,8,16", help="Worker counts.  [default: 2 to 1,024]")
@click.option("--global-batch", type=float, help="Scale strongly, splitting this batch. Needs a curve.")
@click.option("--curve", metavar="8:0.05,32:0.07", help="One worker's measured step time by batch, or batch-lr.json.")
@click.option("--critical-batch", metavar="N", help="Also forecast time to accuracy. A number, or batch-lr.json.")
@click.option("--fewest-steps", type=float, help="Steps to accuracy at a very large batch.")
def forecast(**given: Any) -> Any:
    """Model throughput and efficiency on more GPUs."""
    from scalelab.forecast.forecast import forecast_scaling

    for name in ("intra", "inter"):
        typed = given.pop(f"{name}_gbytes_s")
        if typed is not None:
            if given[name]:
                raise BadInput(f"Give --{name} or --{name}-gbytes-s, and not both.")
            given[name] = typed
    return forecast_scaling(**{name: value for name, value in given.items() if value is not None})
