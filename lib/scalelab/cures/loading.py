"""Cures for a loop that waits for its batches."""

import ast
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import libcst as cst

from scalelab.causes.breakdown import NOTICEABLE, Breakdown
from scalelab.cures.cure import cure
from scalelab.cures.remedy import Remedy, set_to
from scalelab.cures.source import edits
from scalelab.cures.source.edits import NoEdit
from scalelab.cures.source.flow import Flow
from scalelab.cures.source.script import Change, Script
from scalelab.cures.source.sources import Sources, name_of, named, of_kind, stored
from scalelab.harness.messages import LoaderChange, Switches
from scalelab.harness.setup import Loading, Names
from scalelab.harness.training import Training
from scalelab.results.findings import Finding
from scalelab.results.points import INPUT_BOUND_PCT, select

INPUT = "input-bound input-wait"
CHEAPER = "Make a sample cheaper to load: cache it, prepare it beforehand, or read a faster disk."
MOST_WORKERS = 16
SHORT_EPOCH_STEPS = 200  # below it, starting new workers for each epoch can cost more than they gain
BATCHES_PER_START = 8  # a worker that starts anew in each epoch must load so many to repay that
USES_DATA = r"\w*(Loader|Sampler)|ConcatDataset|random_split|\w*decode|save_pretrained|Trainer|to|cuda|clone|size|mean"
PURE = r"loads|dict|list|set|tuple|len|range|sorted|enumerate|zip|int|float|str|items|split\w*|(as)?array|tensor"
A_GPU = re.compile("(?i)(?!.*(cpu|host)).*(device|cuda|gpu|rank).*")


def _enough_workers(training: Training) -> int:
    """To load a batch in the time of the rest of a step."""
    workers = training.loader_workers
    if training.load_share <= NOTICEABLE or not training.loader:
        return workers
    enough = math.ceil(1.25 * max(1, workers) / max(0.05, 1 - training.load_share) - (workers == 0))
    most = min(MOST_WORKERS, max(8, int(training.launch.cores_per_rank)))
    return max(workers, min(most, max(2, enough)))


def _switches(training: Training) -> Switches | None:
    workers = _enough_workers(training)
    restart_s = training.epoch_start_s() / (training.epoch_steps or math.inf)
    restarts = (
        training.loader and workers and not training.loader.persistent and restart_s > NOTICEABLE * training.step_s
    )
    return Switches(loader=LoaderChange(workers)) if workers > training.loader_workers or restarts else None


def _findings(breakdown: Breakdown) -> Iterator[Finding]:
    facts = breakdown.facts
    share = breakdown.input_share
    load_s, start_s = (
        fmean([sample.phases_s.get(phase, 0) for sample in breakdown.top.samples] or [0])
        for phase in ("load", "epoch-start")
    )
    portion = share.value if share else 0
    if portion <= NOTICEABLE:
        return
    message = f"Data loading costs {portion:.0%} of a step{', mostly at the start of each epoch' * (start_s > load_s)}."
    added_s = breakdown.cause_s("input")
    if breakdown.baseline and added_s < 0.8 * portion * breakdown.step_s:
        message += f" The baseline waits too, so only {breakdown.duration(max(0, added_s))} of that is lost in scaling."
    is_bound = 100 * portion > INPUT_BOUND_PCT
    advice = CHEAPER
    subject = "More loader workers"
    owner, prefix = ("Trainer", "dataloader_") if facts.trainer else ("DataLoader", "")
    for point in select(breakdown.experiment, REMEDY.name):
        advice = f"Give the {owner} {prefix}num_workers={point.loader_workers} and {prefix}persistent_workers=True."
        flag = set_to(breakdown.usage, "workers", point.loader_workers or 0)
        if flag:
            advice = f"{flag} If its epochs are short, also give the {owner} {prefix}persistent_workers=True."
        if point.loader_workers == breakdown.top.loader_workers:
            advice = f"Give the {owner} {prefix}persistent_workers=True."
            subject = "Persistent loader workers"
        elif facts.streams:
            advice += " The iterable data set must then split its samples by get_worker_info()."
        else:
            advice += " First check that a worker_init_fn or the data set's own generator gives each its own seed."
        advice += " Persistent workers never see what the script changes in its data set."
    finding = REMEDY.tried(breakdown, "input-bound" if is_bound else "input-wait", message, advice, subject)
    if facts.no_loader:
        ahead = (
            "" if breakdown.place("loader") else "Prepare the batches ahead of the loop, in a DataLoader's workers. "
        )
        finding = replace(finding, remedy=ahead + CHEAPER, where=breakdown.source.loading())
    if finding.step_s_after and finding.severity != "problem" and start_s <= load_s:
        finding = replace(finding, remedy=f"{finding.remedy} {CHEAPER}".strip())
    yield replace(finding, severity="problem" if is_bound else "warning")


REMEDY = Remedy("loader", "with persistent loader workers", _switches, _findings, ("workers", "loader"))


def _loading(script: Script) -> Loading:
    if not script.setup.loading:
        raise NoEdit("No DataLoader was seen to feed the training.")
    return script.setup.loading


def _fills_once(sources: Sources, write: ast.AST) -> bool:
    """`if self.x is None: self.x = ...`, from what the data set holds already. Each worker gets the same."""
    statement = sources.parents[write]
    guard = sources.parents[statement]
    if not (isinstance(guard, ast.If) and ast.unparse(guard.test) == f"{ast.unparse(write)} is None"):
        return False
    nodes = list(ast.walk(statement))
    calls = of_kind(ast.Call, nodes)
    own = set(map(name_of, stored(nodes)))
    others = {each.id for each in of_kind(ast.Name, nodes) if not sources.is_called(each)}
    return statement in guard.body and named(PURE, calls) == calls and others - own <= {"self", "json", "np", "torch"}


def _one_loader(script: Script) -> Iterator[str]:
    yield script.serves_others("loader" if script.calls("loader", "Loader$") else "trainer", "loader")
    if script.trainer == "transformers":
        calls = named("evaluate|predict", script.sources.later, ast.Call)
        given = [each for each in calls if each.args or named(r"\w+_dataset", each.keywords)]
        yield script.sources.about(given, "Check that it suits the data set at {} too: the Trainer uses it for all.")


def _data_stays(script: Script) -> Iterator[str]:
    """Workers load ahead from copies of the data set, so neither the script nor the loading may change it."""
    sources = script.sources
    loading = _loading(script)
    data = Flow(sources, loading.names)
    changes = [each for each in data.writes(sources.later) if not _fills_once(sources, each)]
    changes += data.rebinds(sources.later, loading.reads)
    changes += data.handed_over(sources.later, USES_DATA)
    said = (
        "Check that training does not rely on what {} changes in the data set. Each worker has a copy of its own, "
        "from the epoch's start or, if it is persistent, from the first epoch's."
    )
    yield sources.about(changes, said) or said.format("the script") * loading.changed
    yield from _one_loader(script)
    steering = Flow(sources, Names(classes=loading.samplers)).writes(sources.later)
    steering = (each for each in steering if sources.function_of(each) not in ("set_epoch", "__iter__"))
    yield sources.about(steering, "Check that the sampler may see what {} changes some batches late.")


def _workers_rule(script: Script) -> Iterator[str]:
    sources = script.sources
    loading = _loading(script)
    if loading.streams:
        yield "Check that the iterable data set splits its samples by get_worker_info(), or each worker yields all."
    elif loading.seeds:
        yield f"Check that {loading.seeds}() gives each worker, in each epoch, random numbers of its own."
    if loading.unknown:
        yield f"Check that each worker can use a copy of the data set's {loading.unknown}: all start in the same state."
    yield from _data_stays(script)
    if script.draws_from:
        said = "Check that {} does not set torch's seed to one value in each epoch: the workers' seeds come from it."
        seeding = named(r"(manual|set)_seed|seed(_everything)?", sources.later, ast.Call)
        yield sources.about(
            [each for each in seeding if sources.function_of(each) not in loading.names.functions], said
        )
    seeds = [each.loading.first_seed for each in script.setups if each.loading]
    if script.draws_from - {"torch"} and len(set(seeds)) < len(seeds) and not script.original.loader_workers:
        yield "Give each rank its own torch seed first: workers seed NumPy and `random` from it, and would draw alike."


def _argument(script: Script, name: str, value: int, code: str = "") -> list[Change]:
    """One of the training DataLoader's. Where its worker count is computed, the edit is `code`, with that for {}."""
    if script.trainer == "transformers" and not script.calls("loader", "Loader$"):
        return script.trainer_argument(f"dataloader_{name}", value)
    call = script.call("loader", "Loader$")
    workers = edits.argument(call.node, "num_workers")
    if not code or not workers or isinstance(workers, cst.Integer):
        return [call.set_keyword(name, repr(value))]
    count = call.keyword(name) if name == "num_workers" else call.file.operand(workers)
    return [call.set_keyword(name, code.format(count))]


def _waiting_s(script: Script) -> float:
    return script.now.load_share * script.now.step_s if script.now.loader else 0


def _more_workers(script: Script) -> int:
    wanted = _enough_workers(script.now)
    return wanted if wanted > script.now.loader_workers else 0


@cure("More loader workers", lambda s: _more_workers(s) and 0.9 * _waiting_s(s), _workers_rule, settles=INPUT)
def loader_workers(script: Script) -> list[Change]:
    original = script.original
    count = _more_workers(script)
    knob = script.diagnosed.knobs.get("workers")
    if knob and knob.is_flag and not script.trainer and not script.calls("loader", "Loader$"):  # a library makes it
        return [f"{knob.name}={count}"]
    persistent = []
    if original.loader and not original.loader.persistent and 0 < original.epoch_steps < SHORT_EPOCH_STEPS:
        if _loading(script).changed:  # they must restart to see the change
            count = min(count, max(original.loader_workers + 2, int(original.epoch_steps) // BATCHES_PER_START))
        else:
            persistent = _argument(script, "persistent_workers", True)
    return _argument(script, "num_workers", count, f"max({{}}, {count})") + persistent


def _restart_s(script: Script) -> float:
    now = script.now
    if not now.loader or not now.loader.workers or now.loader.persistent or not now.epoch_steps:
        return 0
    return now.epoch_start_s() / now.epoch_steps if now.long_epochs else _waiting_s(script)


@cure("Persistent loader workers", _restart_s, _workers_rule, settles=INPUT)
def persistent_workers(script: Script) -> list[Change]:
    # The count may be 0 another day, unless it is the patch that gives the loader its workers.
    return _argument(script, "persistent_workers", True, "{} > 0" if script.original.loader_workers else "")


@cure("A longer queue of batches", lambda s: 0.15 * _waiting_s(s) * bool(s.original.loader_workers), _data_stays)
def prefetch(script: Script) -> list[Change]:
    if any(call.keyword("prefetch_factor") for call in script.calls("loader", "Loader$")):
        raise NoEdit("The script sets prefetch_factor itself.")
    return _argument(script, "prefetch_factor", 4, "4 if {} else None")


def _copies(script: Script) -> list[Change]:
    """Those that take the loop's batch to a GPU. A copy back to the host must not be made non-blocking."""
    changes: list[Change] = []
    for file, line in script.stack("forward"):
        for loop in [each for each in file.statements_at(line) if isinstance(each, cst.For)][:1]:
            batch = edits.names(loop.target)
            for each in file.find(cst.CompFor, within=loop):
                batch |= edits.names(each.target) if edits.names(each.iter) & batch else set()
            for call in file.calls("^(to|cuda)$", within=loop):
                node = call.node
                if not isinstance(node.func, cst.Attribute) or file.line(node) > line or len(node.args) > 1:
                    continue
                goes = edits.callee(node) == "cuda" or any(A_GPU.fullmatch(file.code(each)) for each in node.args)
                if goes and re.split(r"\W", call.function)[0] in batch and not call.keyword("non_blocking"):
                    changes.append(call.set_keyword("non_blocking", "True"))
    return changes


def _copying_s(script: Script) -> float:
    can = script.on_gpu and script.original.loader
    if not can or (_loading(script).pins and (script.trainer or not _copies(script))):
        return 0
    return max(0.5 * script.seconds("input") - _waiting_s(script), 0.03 * script.now.step_s)


def _pinned_rule(script: Script) -> Iterator[str]:
    """A non-blocking copy reads the batch later, in the order of its stream."""
    yield script.on_own_gpu()
    yield script.mentions("Stream", "Check that the stream at {} waits for the batch's copy.")
    if not _loading(script).pins:
        yield from _one_loader(script)
    if not script.trainer:
        loops = [each for line in script.sources.stack for each in script.sources.around(line, ast.For)[:1]]
        for loop in loops[-1:]:
            batch = map(name_of, of_kind(ast.Name, ast.walk(loop.target)))
            flow = Flow(script.sources, Names(parameters=set(batch)))
            said = "Check that {} does not change the batch in host memory while it is being copied."
            yield script.sources.about(flow.writes(list(ast.walk(loop))), said)


@cure("Pinned memory and non-blocking copies", _copying_s, _pinned_rule)
def pinned_memory(script: Script) -> list[Change]:
    pins = [] if _loading(script).pins else _argument(script, "pin_memory", True)
    return pins + ([] if script.trainer else _copies(script))
