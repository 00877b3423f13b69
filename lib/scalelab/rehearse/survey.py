"""What a rehearsed launch shows with a free link: its collectives, its memory, its cores and rank 0's own work."""

import ast
import linecache
import math
import re
from collections import Counter, defaultdict

from scalelab.harness.inside import source
from scalelab.harness.messages import MEMORY, REST, Block, Call, Switches
from scalelab.harness.program import shown_place
from scalelab.harness.tracing import ask_places
from scalelab.harness.training import Training
from scalelab.links.link import Fabric
from scalelab.rehearse.runs import summed
from scalelab.rehearse.stored import Chore, Collective, Job
from scalelab.results.format import Place

MOST_STEPS = 64
CHORE_SHARE = 0.02  # of a step
ONLY_RANK_0 = re.compile(
    r"(?i)rank\w*(\([\w.]*\))? (==|<=|in) [\[(]?(0|-1)|not [\w.]*rank|(?<!not )\b[\w.]*"
    r"(is_main|is_master|is_primary|(main|master)_process|(global|process|rank)_?(zero|0))"
)


def survey(training: Training, job: Job, seconds: float) -> dict[Call, float]:
    """Fills in the job's facts, and gives how often each collective is called in a step."""
    launch = training.launch
    passes = training.passes_per_step
    count = training.period * math.ceil(min(MOST_STEPS, seconds / training.step_s) / training.period)
    launch.run(Block(passes, goes_on=True), training.step_s)  # loader workers get going
    before_s = launch.work_s(with_files=False)
    block = Block(count * passes, switches=Switches(counts_calls=True), goes_on=True)
    reports = launch.run(block, count * training.step_s)
    job.cpu_s = max(0, launch.work_s(with_files=False) - before_s) / count
    launch.ask(REST, usual_s=training.step_s)
    ask_places(training)

    watched = training.ranks[0]
    job.steps_s = training.steps_s(training.split(reports))
    job.peak_bytes, job.reserved_bytes, *_ = launch.ask(MEMORY)[0]
    job.global_batch = training.global_batch
    tokens = [batch.tokens.padded for batch in watched.inputs if batch.tokens]
    if tokens and job.global_batch:
        job.sample_tokens = training.per_step(tokens) * training.replicas / job.global_batch
    job.epoch_steps = training.epoch_steps
    job.grad_bytes = watched.grad_bytes
    job.sharding = watched.sharding
    job.backend = launch.first.backend
    job.cores = round(launch.cores_per_rank)
    if "loader" in training.places:
        job.loader = shown_place(training.places["loader"])
    return {call: times / count for call, times in Counter(reports[0].calls).items()}


def collectives(calls: dict[Call, float], fabric: Fabric) -> list[Collective]:
    """Those that carry the most bytes come first."""
    singles = [
        Collective(
            kind=kind,
            group_size=group.size,
            place=place and shown_place(place),
            calls=times,
            bytes=times * message_bytes,
            seconds=times * fabric.seconds(kind, message_bytes, group),
        )
        for (kind, group, message_bytes, place), times in calls.items()
    ]
    return sorted(summed(singles, "kind", "group_size", "place"), key=lambda each: -each.bytes)


def _is_for_rank_0(place: Place) -> bool:
    """Whether the line stands under an `if` that picks rank 0, or in a function that is marked for it."""
    for node in ast.walk(source.tree(place[0])):
        if isinstance(node, ast.If | ast.FunctionDef):
            tests = [node.test] if isinstance(node, ast.If) else node.decorator_list
            is_inside = node.body[0].lineno <= place[1] <= (node.body[-1].end_lineno or 0)
            if is_inside and any(ONLY_RANK_0.search(ast.unparse(test)) for test in tests):
                return True
    return False


def chores(training: Training) -> list[Chore]:
    """From its traced lines. The costliest comes first."""
    linecache.checkcache()
    source.tree.cache_clear()  # a notebook may rehearse an edited script
    step_s = sum(line.seconds for line in training.lines)
    shares: dict[Place, float] = defaultdict(float)
    for line in training.lines:
        for place in list(filter(_is_for_rank_0, line.stack))[:1]:
            shares[shown_place(place)] += line.seconds / step_s
    costly = [Chore(place=place, share=share) for place, share in shares.items() if share >= CHORE_SHARE]
    return sorted(costly, key=lambda chore: -chore.share)
