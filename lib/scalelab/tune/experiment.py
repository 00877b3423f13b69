"""A whole tuning: the diagnosis, the search and the patch. Or else the user's own ideas, side by side."""

from collections.abc import Callable
from typing import Any

from scalelab.causes.breakdown import Breakdown
from scalelab.cures.source.script import Script
from scalelab.diagnose.experiment import diagnose
from scalelab.errors import RunFailed
from scalelab.harness.arguments import labels
from scalelab.harness.budget import Budget
from scalelab.harness.cluster import Cluster
from scalelab.harness.failures import ScriptFailed, last_line
from scalelab.harness.launch import Launch
from scalelab.harness.load import Load
from scalelab.harness.messages import Rehearsed, Request
from scalelab.harness.program import shown_path
from scalelab.harness.progress import say
from scalelab.harness.shown import blank_result
from scalelab.harness.startup import start_launches
from scalelab.harness.tracing import period
from scalelab.tune import patch
from scalelab.tune.offers import changes_of, texts_of
from scalelab.tune.search import NO_TIME, PROOF_BLOCK_S, PROOF_S, Search, is_narrow
from scalelab.tune.stored import PROOF, Outcome, Tuned
from scalelab.tune.versions import FIRST, Version, Versions

STUDY = "tuning"
DIAGNOSIS_S = 60
LEAST_DIAGNOSIS_S = 10
DIAGNOSIS_SHARE = 0.2  # of the budget, between those


def tune(
    cluster: Cluster,
    budget: Budget,
    exact: bool,
    parameters: dict[str, Any],
    rehearsed: Rehearsed | None,
    write: Callable[[Tuned, bytes | None], object],
) -> None:
    """`write` gets the result so far, and the patch if anything has helped, each time that they change."""
    whole_s = budget.seconds
    budget.seconds = min(DIAGNOSIS_S, max(LEAST_DIAGNOSIS_S, DIAGNOSIS_SHARE * whole_s))
    versions = Versions(budget)
    first = Request(seeded=FIRST, rehearsed=rehearsed)
    record = diagnose(cluster, budget, [], parameters, False, first, versions.record_first)
    result = record.result()
    top = record.top
    budget.seconds = whole_s
    versions.follow(top.launch, record.bench.load)
    versions.take_over(top, period(top.lines, top.step_s))
    original = versions.original
    draws_from = {name for each in original.records for name in each.draws_from}
    script = Script(Breakdown(result), top, original.training, versions.setups, original.training, exact, draws_from)

    def write_so_far(search: Search) -> None:
        offers = list(search.kept.values()) if PROOF in search.experiments else []
        texts = texts_of(offers)
        head: dict[str, Any] = dict(result) | {"study": STUDY, "experiments": dict(search.experiments)}
        unproven = {"status": "untried", "why": NO_TIME}
        tuned = Tuned(
            **head,
            outcomes=[
                each.model_copy(update=unproven) if each.status == "kept" and not offers else each
                for each in search.outcomes.values()
            ],
            checks=search.checks.shown if offers else {},
            curves=search.curves,
            patch=patch.shown(texts),
            patch_folder=shown_path(patch.root(list(texts))),
            command=cluster.program.plus(changes_of(offers, str)).shown(),
            extra_warmup_s=search.extra_warmup_s,
            crossed_epoch=original.records[0].crossed if script.setup.loading else None,
            diagnosis=result,
        )
        write(tuned, patch.unified(texts) if offers else None)

    Search(versions, script, write_so_far).run()


def try_arguments(
    cluster: Cluster, budget: Budget, ideas: list[list[str]], parameters: dict[str, Any], rehearsed: Rehearsed | None
) -> Tuned:
    with budget.aside():
        load = Load(cluster)
        launch = start_launches(Launch(cluster, budget, Request(rehearsed=rehearsed)), []).top
        tuned = Tuned(**dict(blank_result(STUDY, launch, parameters)), command=cluster.program.shown())
    versions = Versions(budget)
    versions.follow(launch, load)
    started = [Version("as it is")]
    failures = []
    versions.adopt(started[0], launch)
    for words, name in zip(ideas, labels(ideas), strict=True):
        say(f"Starting the script with {name}")
        version = Version(name, arguments=words)
        try:
            versions.start(version)
            started.append(version)
        except ScriptFailed as failure:
            failures.append(f"With {name}: {failure}")
            tuned.outcomes.append(
                Outcome(id=name, title=name, status="rejected", why=f"It failed: {last_line(failure)}")
            )
    if len(started) == 1:
        raise RunFailed("\n".join(failures))
    seconds = min(0.8 * budget.left(), PROOF_S / 2 * len(started))
    block_s = min(PROOF_BLOCK_S, seconds / 8 / len(started))
    tuned.experiments[PROOF] = versions.compare(started, block_s, seconds, is_narrow, proof=True)
    return tuned
