"""Cures for work that changes no result."""

import ast
import re
from collections.abc import Iterator

import libcst as cst

from scalelab.diagnose import plan
from scalelab.tune import edits
from scalelab.tune.cures.cure import cure
from scalelab.tune.edits import Edit, File, NoEdit
from scalelab.tune.script import Change, Script

GC, EMPTY_CACHE = ("gc", r"^(gc\.)?collect$"), ("empty_cache", "empty_cache$")


def _calls_in_loop(script: Script, topic: str, pattern: str) -> list[tuple[File, cst.Call]]:
    """On any line that ran while steps were traced."""
    found = dict.fromkeys(script.calls(topic, ""))
    for path, line in {cost.stack[-1] for cost in script.survey.lines if cost.stack[-1][0]}:
        file = script.file(path)
        found |= dict.fromkeys((file, call) for call in file.find(cst.Call, line))
    found = dict.fromkeys((file, call) for file, call in found if re.search(pattern, file.code(call.func)))
    if not found:
        raise NoEdit("A library makes that call, and no line of yours.")
    return sorted(found, key=lambda each: (each[0].path, each[0].line(each[1])))


def _only_in_loop(script: Script, topic: str, pattern: str) -> Iterator[str]:
    for file, call in _calls_in_loop(script, topic, pattern):
        line = script.sources.at((str(file.path), file.line(call)))
        if script.sources.scope(line) not in map(script.sources.scope, script.sources.stack):
            said = "Keep the call for {}, if memory is short there: it uses the same helper."
            yield script.sources.about(script.sources.other_ways(line, loops=False), said)


def _gc_rule(script: Script) -> Iterator[str]:
    if any(each.leaves_garbage for each in script.setups):
        yield "Check that memory does not grow over an epoch: the script leaves things that only gc.collect() frees."
    yield from _only_in_loop(script, *GC)


@cure("No gc.collect() in the loop", lambda s: s.remedy_s("no gc", "gc-in-loop"), _gc_rule, settles="gc-in-loop")
def gc_in_loop(script: Script) -> list[Change]:
    return [edits.remove(*found) for found in _calls_in_loop(script, *GC)]


def _empty_cache_rule(script: Script) -> Iterator[str]:
    """Torch empties its cache by itself before it runs out of memory."""
    if script.calls("empty_cache", "empty_cache") or not script.trainer:
        yield from _only_in_loop(script, *EMPTY_CACHE)


@cure(
    "No empty_cache() in the loop",
    lambda script: script.remedy_s("no empty_cache", "empty-cache-in-loop"),
    _empty_cache_rule,
    settles="empty-cache-in-loop",
)
def empty_cache_in_loop(script: Script) -> list[Change]:
    for file, call in script.calls("trainer", ""):
        if edits.keyword(call, "torch_empty_cache_steps"):
            return [edits.set_keyword(file, call, "torch_empty_cache_steps", "None")]
    return [edits.remove(*found) for found in _calls_in_loop(script, *EMPTY_CACHE)]


def _anomaly_rule(script: Script) -> Iterator[str]:
    tries = [each for line in script.sources.stack for each in script.sources.around(line, ast.Try)]
    handlers = [each for block in tries for each in block.handlers]
    catching = [
        each for each in handlers if not each.type or re.search("Exception|RuntimeError", ast.unparse(each.type))
    ]
    yield script.sources.about(catching, "Check that {} does not rely on its error to skip a batch with a NaN.")


@cure(
    "No anomaly detection",
    lambda s: s.remedy_s("no anomaly", "anomaly-detection"),
    _anomaly_rule,
    settles="anomaly-detection",
)
def anomaly_detection(script: Script) -> list[Change]:
    if script.trainer == "lightning" and not script.calls("anomaly", "anomaly"):
        return script.trainer_argument("detect_anomaly", False)
    file, call = script.call("anomaly", "anomaly")
    block = file.statements(call)[0]
    if isinstance(block, cst.With) and len(block.items) == 1 and isinstance(block.body, cst.IndentedBlock):

        def unwrapped(statements: edits.Statements) -> edits.Statements:
            *before, held = statements
            first, *rest = held.body.body
            return [*before, first.with_changes(leading_lines=[*held.leading_lines, *first.leading_lines]), *rest]

        return [Edit(file, block, unwrapped, block)]
    if isinstance(block, cst.With):
        return [
            edits.replace(
                file, call, f"{file.code(call.func).replace('set_', '').replace('detect', 'set_detect')}(False)"
            )
        ]
    return [edits.remove(file, call)]


def _blocking_s(script: Script) -> float:
    found = script.survey.notes.get("debug-variables", "")
    return 0.3 * script.now.stats.step_s * any(each.split("=")[0] in script.survey.places for each in found.split())


def _debugging_rule(script: Script) -> Iterator[str]:
    yield script.mentions("Stream", "Check that the stream at {} is synchronized: blocking launches hide a race.")


@cure("No debugging variables", _blocking_s, _debugging_rule, settles="debug-variable")
def debug_variables(script: Script) -> list[Change]:
    found: list[Change] = []
    for name in (each.split("=")[0] for each in script.survey.notes["debug-variables"].split()):
        for path, line in filter(None, [script.survey.places.get(name)]):
            for statement in script.file(path).find(cst.Assign | cst.Expr, line):
                if len(re.findall("[A-Z_]{9,}", script.file(path).code(statement))) != 1:
                    raise NoEdit(f"The line that sets {name} sets more than that.")
                found.append(edits.remove(script.file(path), statement))
    return found


def _threads(script: Script) -> int:
    """As many as each rank has cores, if it has too many, or too few to train on a CPU."""
    launch = script.now.launch
    spare = int(plan.cores_per_rank(launch)) - script.now.stats.loader.get("workers", 0)
    too_few = not script.on_gpu and spare >= 2 * launch.hellos[0]["threads"]
    return script.remedy("threads").get("threads") or spare * too_few


def _threads_s(script: Script) -> float:
    return (
        script.remedy_s("threads", "thread-oversubscription") or bool(_threads(script)) * 0.2 * script.now.stats.step_s
    )


def _threads_rule(script: Script) -> Iterator[str]:
    yield script.mentions("[sg]et_num_threads", "Check that the count suits {} too.", later=True)


@cure("A thread for each core", _threads_s, _threads_rule, "may", "thread-oversubscription")
def threads(script: Script) -> list[Change]:
    for file, call in script.calls("threads", "set_num_threads"):
        return [edits.replace(file, call.args[0].value, str(_threads(script)))]
    return [script.after_imports(f"torch.set_num_threads({_threads(script)})")]
