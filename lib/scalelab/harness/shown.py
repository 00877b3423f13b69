"""The user's machine, paths and source, as a result file may hold them."""

import itertools
import linecache
from typing import Any

from scalelab.answers.harmless import source_lines
from scalelab.harness.launch import Launch
from scalelab.harness.messages import HARDWARE
from scalelab.harness.program import shown_path, shown_place
from scalelab.results.format import Experiment, Gpu, LineCost, Place, Result, Usage, new_result
from scalelab.timing.machine import describe_machine

CONTEXT_LINES = 2
LONGEST_LINE = 300


def blank_result(study: str, launch: Launch, parameters: dict[str, Any]) -> Result:
    """With the machine as the script sees it."""
    seen = launch.ask(HARDWARE)[0]
    machine = describe_machine("cpu")
    machine.gpus = [Gpu(name=name, memory_bytes=memory, multiprocessors=count) for name, memory, count in seen.gpus]
    machine.python = seen.python
    machine.torch = seen.torch
    if launch.rehearsed_links:
        parameters = parameters | {"rehearsed": f"{launch.workers:,} GPUs over {launch.rehearsed_links}"}
    return new_result(
        study, "custom", {"script": launch.cluster.program.bare or launch.first.script} | parameters, machine
    )


def add_source(experiment: Experiment, lines: list[LineCost], places: dict[str, Place], usage: Usage) -> None:
    """Fills in its `lines`, `places`, `usage` and `source`."""
    linecache.checkcache()
    experiment.usage = usage.model_copy(deep=True)
    shares = [*experiment.usage.holders, *experiment.usage.syncs]
    named = set(itertools.chain(places.values(), *(each.stack for each in lines)))
    named |= {each.place for each in shares if each.place}
    for file in {file for file, _ in named if file}:
        text = source_lines("".join(linecache.getlines(file)).removesuffix("\n"))
        near = {
            line + offset for own, line in named if own == file for offset in range(-CONTEXT_LINES, CONTEXT_LINES + 1)
        }
        experiment.source[shown_path(file)] = {
            n: line.rstrip()[:LONGEST_LINE] for n, line in enumerate(text, 1) if n in near
        }
    experiment.lines = [each.model_copy(update={"stack": list(map(shown_place, each.stack))}) for each in lines]
    for share in shares:
        share.place = share.place and shown_place(share.place)
    experiment.places = {topic: shown_place(place) for topic, place in places.items()}
