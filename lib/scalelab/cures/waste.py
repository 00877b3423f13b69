"""Cures for work that changes no result."""

import ast
import re
from collections.abc import Iterator

import libcst as cst

from scalelab.causes.breakdown import NOTICEABLE, Breakdown
from scalelab.cures.cure import cure
from scalelab.cures.remedy import Remedy
from scalelab.cures.source import edits
from scalelab.cures.source.edits import Call, NoEdit
from scalelab.cures.source.script import Change, Script
from scalelab.harness.messages import Switches
from scalelab.results.findings import Finding

CALLS = {"gc": r"^(gc\.)?collect$", "empty_cache": "empty_cache$"}


def _leaving_out(topic: str, name: str, what: str, advice: str) -> Remedy:
    def findings(breakdown: Breakdown) -> Iterator[Finding]:
        share = remedy.saved_s(breakdown) / breakdown.step_s
        finding = remedy.tried(breakdown, name, f"{share:.0%} of each step goes to {what}.", advice)
        if finding.remedy and share > NOTICEABLE:
            yield finding

    switches = Switches(without=topic)
    remedy = Remedy(
        f"no {topic}", f"without {what}", lambda each: switches if topic in each.waste else None, findings, (topic,)
    )
    return remedy


GC = _leaving_out("gc", "gc-in-loop", "gc.collect()", "Take it out of the loop, or call it once an epoch.")
EMPTY_CACHE = _leaving_out(
    "empty_cache",
    "empty-cache-in-loop",
    "torch.cuda.empty_cache()",
    "Take it out of the loop: torch reuses that memory.",
)
ANOMALY = _leaving_out(
    "anomaly", "anomaly-detection", "autograd's anomaly detection", "Switch it off until you are looking for a NaN."
)
REMEDIES = [GC, EMPTY_CACHE, ANOMALY]


def _calls_in_loop(script: Script, topic: str) -> list[Call]:
    """On any line that ran while steps were traced."""
    places = {cost.stack[-1] for cost in script.diagnosed.lines} | {script.places.get(topic, ("", 0))}
    calls = [each for place in sorted(places) if place[0] for each in script.calls_at(place)]
    calls = [call for call in dict.fromkeys(calls) if re.search(CALLS[topic], call.function)]
    if not calls:
        raise NoEdit("A library makes that call, and no line of yours.")
    return calls


def _only_in_loop(script: Script, topic: str) -> Iterator[str]:
    for file, call in _calls_in_loop(script, topic):
        line = script.sources.at(file.place(call))
        if script.sources.scope(line) not in map(script.sources.scope, script.sources.stack):
            said = "Keep the call for {}, if memory is short there: it uses the same helper."
            yield script.sources.about(script.sources.other_ways(line, loops=False), said)


def _gc_rule(script: Script) -> Iterator[str]:
    if any(each.leaves_garbage for each in script.setups):
        yield "Check that memory does not grow over an epoch: the script leaves things that only gc.collect() frees."
    yield from _only_in_loop(script, "gc")


@cure("No gc.collect() in the loop", lambda script: script.saved_s(GC), _gc_rule, settles="gc-in-loop")
def gc_in_loop(script: Script) -> list[Change]:
    return [edits.remove(*each) for each in _calls_in_loop(script, "gc")]


def _empty_cache_rule(script: Script) -> Iterator[str]:
    """Torch empties its cache by itself before it runs out of memory."""
    if script.calls("empty_cache", "empty_cache") or not script.trainer:
        yield from _only_in_loop(script, "empty_cache")


@cure(
    "No empty_cache() in the loop",
    lambda script: script.saved_s(EMPTY_CACHE),
    _empty_cache_rule,
    settles="empty-cache-in-loop",
)
def empty_cache_in_loop(script: Script) -> list[Change]:
    for call in script.calls("trainer"):
        if call.keyword("torch_empty_cache_steps"):
            return [call.set_keyword("torch_empty_cache_steps", "None")]
    return [edits.remove(*each) for each in _calls_in_loop(script, "empty_cache")]


def _anomaly_rule(script: Script) -> Iterator[str]:
    tries = [each for line in script.sources.stack for each in script.sources.around(line, ast.Try)]
    handlers = [each for block in tries for each in block.handlers]
    catching = [
        each for each in handlers if not each.type or re.search("Exception|RuntimeError", ast.unparse(each.type))
    ]
    yield script.sources.about(catching, "Check that {} does not rely on its error to skip a batch with a NaN.")


@cure(
    "No anomaly detection",
    lambda script: script.saved_s(ANOMALY),
    _anomaly_rule,
    settles="anomaly-detection",
)
def anomaly_detection(script: Script) -> list[Change]:
    if script.trainer == "lightning" and not script.calls("anomaly", "anomaly"):
        return script.trainer_argument("detect_anomaly", False)
    file, call = script.call("anomaly", "anomaly")
    if isinstance(file.statements(call)[0], cst.With):
        return [edits.replace(file, call, "torch.autograd.set_detect_anomaly(False)")]
    return [edits.remove(file, call)]


def variable_findings(breakdown: Breakdown) -> Iterator[Finding]:
    for setting in breakdown.facts.debug_variables.split():
        message = f"{setting} is set. It is for debugging, and slows each step by an amount that was not measured."
        yield Finding("debug-variable", "warning", message, "Unset it.", where=breakdown.place(setting.split("=")[0]))


def _variables(script: Script) -> list[str]:
    """Those that the source sets."""
    return sorted({setting.split("=")[0] for setting in script.diagnosed.debug_variables} & script.places.keys())


def _debugging_rule(script: Script) -> Iterator[str]:
    yield script.mentions("Stream", "Check that the stream at {} is synchronized: blocking launches hide a race.")


@cure(
    "No debugging variables",
    lambda script: 0.3 * script.now.step_s * bool(_variables(script)),
    _debugging_rule,
    settles="debug-variable",
)
def debug_variables(script: Script) -> list[Change]:
    changes: list[Change] = []
    for name in _variables(script):
        path, line = script.places[name]
        file = script.file(path)
        for statement in file.find(cst.Assign | cst.Expr, line):
            if len(re.findall("[A-Z_]{9,}", file.code(statement))) != 1:
                raise NoEdit(f"The line that sets {name} sets more than that.")
            changes.append(edits.remove(file, statement))
    return changes
