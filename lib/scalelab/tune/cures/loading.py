"""Cures for a loop that waits for its batches."""

import re

import libcst as cst

from scalelab.tune import edits
from scalelab.tune.cures.cure import cure
from scalelab.tune.edits import NoEdit
from scalelab.tune.script import Change, Script

INPUT = "input-bound input-wait"
SHORT_EPOCH_STEPS = 200  # below it, starting new workers for each epoch can cost more than they gain
KEEPS_DATA = "Each worker has its own copy of the data set. Persistent ones never see what the script changes in it."


def _argument(script: Script, name: str, value: int, code: str = "") -> list[Change]:
    """One of the training DataLoader's. The edit writes `code`, with {given} for what stands there now."""
    if script.trainer == "transformers" and not script.calls("loader", "Loader$"):
        return script.trainer_argument(f"dataloader_{name}", value)
    file, call = script.call("loader", "Loader$")
    given = edits.keyword(call, name)
    if given and not isinstance(given.value, cst.Integer):
        text = file.code(given.value)
        key = re.split(r"\W+", text.strip("'\"]"))[-1] if edits.is_variable(given.value) else ""
        if override := script.option(key, value):
            return [override]
        if code:
            return [edits.set_keyword(file, call, name, code.format(given=text))]
    return [edits.set_keyword(file, call, name, repr(value))]


def _operand(file: edits.File, value: cst.BaseExpression) -> str:
    return file.code(value) if edits.is_variable(value) or isinstance(value, cst.Call) else f"({file.code(value)})"


def _waiting_s(script: Script) -> float:
    return script.now.stats.load_share * script.now.stats.step_s if script.now.stats.loader else 0


def _workers(script: Script) -> int:
    """As many as a diagnosis would try, if that is more than it has."""
    wanted = script.remedy("loader").get("loader", {}).get("workers", 0)
    return wanted if wanted > script.now.stats.loader.get("workers", 0) else 0


@cure("More loader workers", lambda script: _workers(script) and 0.9 * _waiting_s(script), "no", INPUT, KEEPS_DATA)
def loader_workers(script: Script) -> list[Change]:
    stats, count = script.original.stats, _workers(script)
    if stats.loader["streams"]:
        raise NoEdit("Each worker would read the whole of an iterable data set, unless it splits its samples.")
    changes = _argument(script, "num_workers", count, f"max({{given}}, {count})")
    is_short = 0 < (stats.epoch_steps or 0) < SHORT_EPOCH_STEPS
    if is_short and not stats.loader["persistent"] and not script.setup["loader"]["changes_itself"]:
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


@cure("Persistent loader workers", _restart_s, settles=INPUT, caution=KEEPS_DATA)
def persistent_workers(script: Script) -> list[Change]:
    if script.setup["loader"]["changes_itself"] or script.original.stats.loader["streams"]:
        raise NoEdit("The data set may change between epochs, which persistent workers would not see.")
    return _persistent(script, not script.original.stats.loader["workers"] and not script.setup["options"])


@cure(
    "A longer queue of batches",
    lambda script: 0.15 * _waiting_s(script) * bool(script.original.stats.loader.get("workers")),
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
                goes = edits.callee(call) == "cuda" or re.search("(?i)device|cuda|gpu|rank", target)
                if goes and re.split(r"\W", file.code(call))[0] in batch and not edits.keyword(call, "non_blocking"):
                    found.append(edits.set_keyword(file, call, "non_blocking", "True"))
    return found


def _copying_s(script: Script) -> float:
    can = script.on_gpu and "loader" in script.setup and script.original.stats.loader
    if not can or (script.setup["loader"]["pins"] and (script.trainer or not _copies(script))):
        return 0
    return max(0.5 * script.seconds("input") - _waiting_s(script), 0.03 * script.now.stats.step_s)


@cure("Pinned memory and non-blocking copies", _copying_s)
def pinned_memory(script: Script) -> list[Change]:
    pins = [] if script.setup["loader"]["pins"] else _argument(script, "pin_memory", True)
    return pins + ([] if script.trainer else _copies(script))
