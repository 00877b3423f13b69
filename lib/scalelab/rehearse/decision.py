"""A rehearsal's answer: how many GPUs are worth having, which link they need, and where the job fits."""

import math

from scalelab.rehearse.runs import Run, loading_share
from scalelab.rehearse.stored import Rehearsed
from scalelab.results.format import Machine
from scalelab.results.points import GOOD_EFFICIENCY
from scalelab.results.words import plural, rounded, size

KEEPS = 0.9  # of a free link's speed
WIDEST = 2  # times its lower end, beyond which a step decides nothing


def hardware(machine: Machine) -> str:
    return f"one {machine.gpus[0].name}" if machine.gpus else f"a CPU ({machine.cpu})"


def name(run: Run) -> str:
    return plural(run.gpus, "GPU") + (run.arguments and f" with {run.arguments}")


def on_best_links(runs: list[Run]) -> list[Run]:
    """For each job that was timed, the run whose links take least time."""
    timed = sorted((run for run in runs if run.step_s), key=lambda run: -run.link_s)
    return sorted({name(run): run for run in timed}.values(), key=lambda run: run.gpus)


class Decision:
    def __init__(self, result: Rehearsed, runs: list[Run]) -> None:
        self.result = result
        self.runs = runs
        self.best = on_best_links(runs)
        known = sorted((run for run in self.best if run.samples_per_s), key=_pace)
        self.fastest = dict(sorted({run.gpus: run for run in known}.items()))  # of each count
        paces = {gpus: _pace(run) for gpus, run in self.fastest.items()}
        self.efficiency = {gpus: pace / paces[min(paces)] for gpus, pace in paces.items() if len(paces) > 1}
        self.worth = max((gpus for gpus, share in self.efficiency.items() if share >= GOOD_EFFICIENCY), default=None)
        if any(run.step_s and run.step_s.value > WIDEST * run.step_s.low for run in self.fastest.values()):
            self.worth = None
        self.fewest = min((run.gpus for run in runs if run.fits), default=None)
        tops = [name(self.fastest.get(run.gpus, run)) for run in self.best[-1:]]
        self.choices = [run for run in runs if name(run) in tops and run.step_s and run.gpus > 1]
        self.link = max((run for run in self.choices if run.keeps >= KEEPS), key=lambda run: run.link_s, default=None)

    def in_words(self) -> str:
        answer = " ".join(filter(None, [self._count(), self._link(), self._memory()]))
        return f"Rehearsed on {hardware(self.result.machine)}: {answer[0].lower()}{answer[1:]}"

    def _count(self) -> str:
        if not self.worth:
            why = "the timings vary too much" if self.efficiency else "no two counts were timed"
            return f"We cannot tell how many GPUs are worth having, because {why}." * bool(self.fewest)
        best = self.fastest[self.worth]
        more = [run for gpus, run in self.fastest.items() if gpus > self.worth]
        not_ = "not" if more and self._is_sure(more[0]) else "probably not"
        if self.worth == min(self.fastest):
            said = f"As the job stands, {name(more[0])} are {not_} worth having over {best.gpus:,}."
            return f"{said} {_speed(more[0])}{self._limit(more[0])}"
        said = f"{name(best)} are {'' if self._is_sure(best) else 'probably '}worth having"
        if more:
            return f"{said}, and {more[0].gpus:,} are {not_}. {_speed(best)}{self._limit(more[0])}"
        untimed = [gpus for gpus in self.result.asked_gpus if gpus > self.worth]
        rest = f"and {untimed[0]:,} could not be timed" if untimed else "the most that was tried"
        return f"{said}, {rest}. {_speed(best)}".strip()

    def _is_sure(self, run: Run) -> bool:
        """Whether its whole band lies on one side of what is worth having."""
        assert run.step_s
        band = run.speedup or run.step_s.inverse()
        return bool(band.scaled(self.efficiency[run.gpus] / band.value).side_of(GOOD_EFFICIENCY))

    def _limit(self, run: Run) -> str:
        first = self.fastest[min(self.fastest)]
        share = self.efficiency[run.gpus]
        percent = math.floor(100 * share + 1e-6)  # never rounded up to what is worth having
        said = f"On {name(run)}, each does only {percent}% of the work that it does on {first.gpus:,}"
        if run.keeps < share**0.5:  # the link is the larger of two factors
            return f"{said}, mostly because they wait for the link."
        if run.global_batch / run.gpus < 0.9 * first.global_batch / first.gpus:
            fixed = "loading a batch" if loading_share(run) > 0.5 else "a step"
            return f"{said}, mostly because its batch is smaller, and {fixed} does not shrink with it."
        return f"{said}, mostly because its step is longer even with a free link."

    def _link(self) -> str:
        if not self.choices:
            return ""
        best = min(self.choices, key=lambda run: run.link_s)
        if not self.link:
            return (
                f"On {name(best)}, no link that was tried keeps {KEEPS:.0%} of a free link's speed: "
                f"over {best.link_names}, {best.keeps:.0%} is left."
            )
        said = f"Of the links tried on {name(best)}, {self.link.link_names} is the slowest that keeps {KEEPS:.0%} of a "
        said += "free link's speed."
        slower = [run for run in self.choices if run.link_s > self.link.link_s]
        for run in sorted(slower, key=lambda run: run.link_s)[:1]:
            said += f" Over {run.link_names}, {run.keeps:.0%} is left."
        return said

    def _memory(self) -> str:
        fitting = [run for run in self.runs if run.fits and run.gpus == self.fewest]
        if not fitting:
            return (
                f"It does not fit: it runs out of memory even on {plural(max(run.gpus for run in self.runs), 'GPU')}."
            )
        first = min(fitting, key=lambda run: run.peak_bytes or 0)
        said = f"It fits on {name(first)}, with a peak of {size(first.peak_bytes or 0)}."
        fewer = [run.gpus for run in self.runs if run.gpus < first.gpus and run.arguments == first.arguments]
        return said + (f" On {max(fewer):,} it runs out of memory." if fewer else "")


def _pace(run: Run) -> float:
    """Of one GPU."""
    return (run.samples_per_s or 0) / run.gpus


def _speed(run: Run) -> str:
    """The headline's comparison, with its band."""
    if not run.speedup:
        return ""
    is_faster = run.speedup.value >= 1
    value, low, high = rounded(run.speedup if is_faster else run.speedup.inverse(), "×")
    how = f"{value}× {'faster' if is_faster else 'slower'}"
    return f"Over {run.fabric.names}, {run.gpus:,} train {how} than one ({low} to {high}). "
