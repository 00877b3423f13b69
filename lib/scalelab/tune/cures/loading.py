"""Cures for a loop that waits for its batches."""

import ast
import re
from collections.abc import Iterator

import libcst as cst

from scalelab.tune import edits
from scalelab.tune.cures.cure import cure
from scalelab.tune.edits import NoEdit
from scalelab.tune.flow import Flow
from scalelab.tune.inside.facts import Loading, Names
from scalelab.tune.script import Change, Script
from scalelab.tune.sources import Sources, named

INPUT = "input-bound input-wait"
SHORT_EPOCH_STEPS = 200  # below it, starting new workers for each epoch can cost more than they gain
BATCHES_PER_START = 8  # a worker that starts anew in each epoch must load so many to repay that
USES_DATA = r"\w*(Loader|Sampler)|ConcatDataset|random_split|\w*decode|save_pretrained|Trainer|to|cuda|clone|size|mean"
PURE = r"loads|dict|list|set|tuple|len|range|sorted|enumerate|zip|int|float|str|items|split\w*|(as)?array|tensor"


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
    calls = [each for each in nodes if isinstance(each, ast.Call)]
    own = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    others = {each.id for each in nodes if isinstance(each, ast.Name) and not sources.is_called(each)}
    return statement in guard.body and named(PURE, calls) == calls and others - own <= {"self", "json", "np", "torch"}


def _one_loader(script: Script) -> Iterator[str]:
    yield script.serves_others("loader" if script.calls("loader", "Loader$") else "trainer", "loader")
    if script.trainer == "transformers":
        calls = [each for each in named("evaluate|predict", script.sources.later) if isinstance(each, ast.Call)]
        given = [each for each in calls if each.args or named(r"\w+_dataset", each.keywords)]
        yield script.sources.about(given, "Check that it suits the data set at {} too: the Trainer uses it for all.")


def _data_changes(script: Script) -> str:
    """Workers load ahead from copies of the data set, so neither the script nor the loading may change it."""
    sources, loading = script.sources, _loading(script)
    data = Flow(sources, loading.names)
    changes = [each for each in data.writes(sources.later) if not _fills_once(sources, each)]
    changes += data.rebinds(sources.later, loading.reads)
    changes += data.handed_over(sources.later, USES_DATA)
    said = (
        "Check that training does not rely on what {} changes in the data set. Each worker has a copy of its own, "
        "from the epoch's start or, if it is persistent, from the first epoch's."
    )
    return sources.about(changes, said) or said.format("the script") * loading.changed


def _data_stays(script: Script) -> Iterator[str]:
    sources, loading = script.sources, _loading(script)
    yield _data_changes(script)
    yield from _one_loader(script)
    steering = Flow(sources, Names(classes=loading.samplers)).writes(sources.later)
    steering = (each for each in steering if getattr(sources.scope(each), "name", "") not in ("set_epoch", "__iter__"))
    yield sources.about(steering, "Check that the sampler may see what {} changes some batches late.")


def _workers_rule(script: Script) -> Iterator[str]:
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
        seeding = named(r"(manual|set)_seed|seed(_everything)?", script.sources.later)
        own = loading.names.functions
        calls = [each for each in seeding if isinstance(each, ast.Call)]
        yield script.sources.about([c for c in calls if getattr(script.sources.scope(c), "name", "") not in own], said)
    seeds = [each.loading.first_seed for each in script.setups if each.loading]
    if script.draws_from - {"torch"} and len(set(seeds)) < len(seeds) and not script.original.stats.loader["workers"]:
        yield "Give each rank its own torch seed first: workers seed NumPy and `random` from it, and would draw alike."


def _argument(script: Script, name: str, value: int, code: str = "") -> list[Change]:
    """One of the training DataLoader's. The edit writes `code`, with {given} for what stands there now."""
    if script.trainer == "transformers" and not script.calls("loader", "Loader$"):
        return script.trainer_argument(f"dataloader_{name}", value)
    file, call = script.call("loader", "Loader$")
    given = edits.keyword(call, name)
    if code and given and not isinstance(given.value, cst.Integer):
        return [edits.set_keyword(file, call, name, code.format(given=file.code(given.value)))]
    return [edits.set_keyword(file, call, name, repr(value))]


def _operand(file: edits.File, value: cst.BaseExpression) -> str:
    return file.code(value) if edits.is_variable(value) or isinstance(value, cst.Call) else f"({file.code(value)})"


def _waiting_s(script: Script) -> float:
    return script.now.stats.load_share * script.now.stats.step_s if script.now.stats.loader else 0


def _workers(script: Script) -> int:
    """As many as a diagnosis would try, if that is more than it has."""
    wanted = script.remedy("loader").get("loader", {}).get("workers", 0)
    return wanted if wanted > script.now.stats.loader.get("workers", 0) else 0


@cure("More loader workers", lambda script: _workers(script) and 0.9 * _waiting_s(script), _workers_rule, settles=INPUT)
def loader_workers(script: Script) -> list[Change]:
    stats, count = script.original.stats, _workers(script)
    restarts_often = 0 < (stats.epoch_steps or 0) < SHORT_EPOCH_STEPS and not stats.loader["persistent"]
    must_restart = restarts_often and _loading(script).changed  # to see the change
    if must_restart:
        count = min(count, max(stats.loader["workers"] + 2, int(stats.epoch_steps or 0) // BATCHES_PER_START))
    changes = _argument(script, "num_workers", count, f"max({{given}}, {count})")
    if restarts_often and not must_restart:
        changes += _persistent(script, not isinstance(changes[0], str))
    return changes


def _persistent(script: Script, is_raised: bool) -> list[Change]:
    for file, call in script.calls("loader", "Loader$")[-1:]:
        workers = edits.keyword(call, "num_workers")
        if workers and not isinstance(workers.value, cst.Integer) and not is_raised:  # it may be 0 another day
            return [edits.set_keyword(file, call, "persistent_workers", f"{_operand(file, workers.value)} > 0")]
    return _argument(script, "persistent_workers", True)


def _restart_s(script: Script) -> float:
    stats = script.now.stats
    if not stats.loader.get("workers") or stats.loader["persistent"] or not stats.epoch_steps:
        return 0
    return script.now.epoch_start_s({}) / stats.epoch_steps if stats.long_epochs else _waiting_s(script)


@cure("Persistent loader workers", _restart_s, _workers_rule, settles=INPUT)
def persistent_workers(script: Script) -> list[Change]:
    return _persistent(script, not script.original.stats.loader["workers"])


@cure(
    "A longer queue of batches",
    lambda script: 0.15 * _waiting_s(script) * bool(script.original.stats.loader.get("workers")),
    _data_stays,
)
def prefetch(script: Script) -> list[Change]:
    for file, call in script.calls("loader", "Loader$")[-1:]:
        if edits.keyword(call, "prefetch_factor"):
            raise NoEdit("The script sets prefetch_factor itself.")
        if (workers := edits.keyword(call, "num_workers")) and not isinstance(workers.value, cst.Integer):
            return [edits.set_keyword(file, call, "prefetch_factor", f"4 if {_operand(file, workers.value)} else None")]
    return _argument(script, "prefetch_factor", 4)


def _copies(script: Script) -> list[Change]:
    """Those that take the loop's batch to a GPU. A copy back to the host must not be made non-blocking."""
    found: list[Change] = []
    for file, line in script.stack("forward"):
        for loop in [each for each in file.statements_at(line) if isinstance(each, cst.For)][:1]:
            batch = edits.names(loop.target)
            for each in file.find(cst.CompFor, within=loop):
                batch |= edits.names(each.target) if edits.names(each.iter) & batch else set()
            for call in file.find(cst.Call, within=loop):
                if not isinstance(call.func, cst.Attribute) or file.line(call) > line or len(call.args) > 1:
                    continue
                target = file.code(call.args[0]) if edits.callee(call) == "to" and call.args else ""
                goes = edits.callee(call) == "cuda" or re.fullmatch(
                    "(?i)(?!.*(cpu|host)).*(device|cuda|gpu|rank).*", target
                )
                if goes and re.split(r"\W", file.code(call))[0] in batch and not edits.keyword(call, "non_blocking"):
                    found.append(edits.set_keyword(file, call, "non_blocking", "True"))
    return found


def _copying_s(script: Script) -> float:
    can = script.on_gpu and script.setup.loading and script.original.stats.loader
    if not can or (_loading(script).pins and (script.trainer or not _copies(script))):
        return 0
    return max(0.5 * script.seconds("input") - _waiting_s(script), 0.03 * script.now.stats.step_s)


def _pinned_rule(script: Script) -> Iterator[str]:
    """A non-blocking copy reads the batch later, in the order of its stream."""
    yield script.on_own_gpu()
    yield script.mentions("Stream", "Check that the stream at {} waits for the batch's copy.")
    if not _loading(script).pins:
        yield from _one_loader(script)
    if not script.trainer:
        loops = [each for line in script.sources.stack for each in script.sources.around(line, ast.For)[:1]]
        for loop in loops[-1:]:
            batch = [each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)]
            flow = Flow(script.sources, Names(parameters=set(batch)))
            said = "Check that {} does not change the batch in host memory while it is being copied."
            yield script.sources.about(flow.writes(list(ast.walk(loop))), said)


@cure("Pinned memory and non-blocking copies", _copying_s, _pinned_rule)
def pinned_memory(script: Script) -> list[Change]:
    pins = [] if _loading(script).pins else _argument(script, "pin_memory", True)
    return pins + ([] if script.trainer else _copies(script))
