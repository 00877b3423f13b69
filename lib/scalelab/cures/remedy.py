"""A remedy is a cure as a diagnosis tries it: a switch in the running script, and the finding on its outcome."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from scalelab.answers.times import duration
from scalelab.causes.breakdown import Breakdown
from scalelab.causes.chain import mean_step
from scalelab.harness.messages import Switches
from scalelab.harness.training import Training
from scalelab.results.findings import Finding, Severity
from scalelab.results.format import Usage
from scalelab.results.points import MATERIAL, select, step_times
from scalelab.results.stats import Estimate, ratio
from scalelab.results.words import number

TUNE_TRIES = " scalelab tune can try that."
WIDE = 1.5  # an interval that reaches from under 1 to here does not show that a change is useless


def factor(times: Estimate) -> str:
    return f"{number(times.value, 2 if times.value > MATERIAL else 3)}×"


def set_to(usage: Usage, topic: str, value: int) -> str:
    """A sentence that names the user's flag or config key, if that is known."""
    name = usage.knobs.get(topic, "")
    return f"Run it with {name}={value}." if name.startswith("-") else name and f"Set the config key {name} to {value}."


@dataclass(frozen=True)
class Remedy:
    name: str  # of its setting in a result file
    label: str  # of that setting in a figure
    switches: Callable[[Training], Switches | None]  # None where it does not apply
    findings: Callable[[Breakdown], Iterator[Finding]]
    places: tuple[str, ...]  # the settings of the script that it points to, the best first

    def tried(self, breakdown: Breakdown, name: str, message: str, advice: str, subject: str = "That") -> Finding:
        """A fault is a problem once its remedy has been seen to help. A remedy that did not help is not given."""
        where = breakdown.place(*self.places)
        point = breakdown.measured(self.name)
        if not point or breakdown.top.status != "ok":
            advice += "".join(
                f" Not tried: {each.note}." for each in select(breakdown.experiment, self.name) if each.note
            )
            return Finding(name, "warning", message, advice, where=where)
        faster = ratio(step_times(breakdown.top), step_times(point))
        step_s = mean_step(point).value
        severity: Severity = "info"
        if faster.low > 1:
            severity = "problem" if faster.value > MATERIAL else "warning"
            advice += f" The change was tried, and made a step {factor(faster)} faster: {duration(step_s)}."
        elif faster.value > MATERIAL or faster.high > WIDE:
            advice += " The change was tried, but the timings vary too much to tell whether it helps."
        else:
            message += f" {subject} did not help."
            advice = ""
        return Finding(name, severity, message, advice, step_s, where=where)

    def saved_s(self, breakdown: Breakdown) -> float:
        point = breakdown.measured(self.name)
        return breakdown.step_s - mean_step(point).value if point else 0
