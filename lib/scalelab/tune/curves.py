"""Trains the patched script and the original for some hundred steps, and holds their gap against that between seeds."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from scalelab.harness.failures import ScriptFailed
from scalelab.harness.messages import RECORDED, Block
from scalelab.harness.progress import say
from scalelab.tune.numerics import LEEWAY, by_step, percent
from scalelab.tune.versions import Version, Versions

MOST_STEPS = 300
FEWEST_STEPS = 50
STRIDE = 10  # steps, after which the losses are fetched: the script may end in the next
WATCHING = 1.4  # times a step's usual time
WINDOWS = 5  # in the later half
ALWAYS_ALLOWED = 0.02
SEEDS = {"original, seed 2": 2, "original, seed 3": 3}


class Gaps(NamedTuple):
    """From the original, as shares of its mean loss."""

    steps: int
    patched: float
    seeds: float
    is_higher: bool  # the patched script's loss


def run(versions: Versions, original: Version, best: Version) -> dict[str, list[float]]:
    """Each run's loss in every step. Empty if there is no time, or the script is too short."""
    runs = [original.again("original"), best.again("patched")]
    runs += [original.again(name, nudge=seed) for name, seed in SEEDS.items()]
    step_s = WATCHING * ((len(runs) - 1) * original.training.step_s + best.training.step_s)
    together = versions.has_room_for(len(runs), best)
    starting_s = versions.start_s * (2 if together else len(runs)) + best.records[0].compiling_s
    steps = min(MOST_STEPS, STRIDE * int((versions.budget.left() - starting_s) / step_s / STRIDE))
    if steps < FEWEST_STEPS:
        return {}
    say(f"Comparing the loss over {steps} steps")
    versions.stop()
    launches = [versions.launch(each, steps=steps, epoch_steps=0, seed=each.nudge, calm=False) for each in runs]
    for launch in launches * together:
        launch.begin()
    losses: dict[str, list[float]] = {}
    for version, launch in zip(runs, launches, strict=True):
        passes = version.passes or versions.passes
        losses[version.name] = []
        with suppress(ScriptFailed):
            launch.start()
            while launch.passes < steps * passes:
                launch.run(Block(min(STRIDE * passes, steps * passes - launch.passes), goes_on=True), None)
                losses[version.name] = by_step(launch.ask(RECORDED)[0].losses, passes)
        launch.stop()
    steps = min(map(len, losses.values()))
    finite = {name: np.nan_to_num(each[:steps], nan=1e30, posinf=1e30).tolist() for name, each in losses.items()}
    return finite if steps >= FEWEST_STEPS else {}


def gaps(curves: dict[str, list[float]]) -> Gaps:
    base = np.array(curves["original"])
    scale = np.median(np.abs(base)) + np.abs(base[0]) / 20 or 1  # a loss that nears 0 would make any gap large

    def apart(name: str) -> np.ndarray:
        later = (np.array(curves[name]) - base)[len(base) // 2 :]
        return np.array([window.mean() for window in np.array_split(later, WINDOWS)]) / scale

    sizes = {name: float(np.sqrt(np.mean(apart(name) ** 2))) for name in ("patched", *SEEDS)}
    return Gaps(len(base), sizes.pop("patched"), max(sizes.values()), bool(apart("patched").mean() > 0))


def in_words(curves: dict[str, list[float]]) -> str:
    steps, patched, seeds, _ = gaps(curves)
    return (
        f"Over {steps} steps, the patched script's loss ended {percent(patched)} from the original's. "
        f"Another seed moves that by up to {percent(seeds)}."
    )


def doubt(curves: dict[str, list[float]]) -> str:
    """Why the changes that round are not shown safe, or nothing."""
    if not curves:
        return ""
    _, patched, seeds, is_higher = gaps(curves)
    is_worse = is_higher and patched > max(ALWAYS_ALLOWED, LEEWAY * seeds)
    return f"Check that it converges: with the changes that round, the loss fell behind. {in_words(curves)}" * is_worse
