"""A whole tuning: the diagnosis, the search and the patch. Or else the user's own ideas, side by side."""

from dataclasses import replace
from typing import Any

from scalelab.answers import harmless
from scalelab.diagnose import experiment
from scalelab.diagnose.cluster import Cluster
from scalelab.diagnose.describe import blank_result
from scalelab.diagnose.diagnosis import Diagnosis
from scalelab.diagnose.failures import Crashed, Ended, Hung, last_line
from scalelab.diagnose.job import say
from scalelab.diagnose.launch import Budget, OutOfTime
from scalelab.diagnose.load import Load
from scalelab.diagnose.startup import start_launches
from scalelab.diagnose.tracing import period, shown_path
from scalelab.errors import RunFailed
from scalelab.tune import edits, patch, search
from scalelab.tune.script import Script
from scalelab.tune.stored import PROOF, Outcome, Tuned
from scalelab.tune.versions import Bench, Version

STUDY = "tuning"
DIAGNOSIS_S, DIAGNOSIS_SHARE = 60, 0.3  # of the budget, the smaller
TOO_SMALL = "The budget ran out before the script had been timed. Raise `budget_s`."


def tune(cluster: Cluster, budget: Budget, exact: bool, parameters: dict[str, Any]) -> tuple[Tuned, bytes | None]:
    """The result, and the patch if anything helped."""
    whole_s, budget.seconds = budget.seconds, min(DIAGNOSIS_S, DIAGNOSIS_SHARE * budget.seconds)
    result, top, survey = experiment.diagnose(cluster, budget, None, parameters, say, smaller_counts=False)
    top.launch.stop()
    for number in cluster.running():  # one that tried another transport
        replace(top.launch, number=number).stop()
    budget.seconds = whole_s
    bench = Bench(top.launch, top.stats.passes_per_step, period(survey.lines, top.stats.step_s), Load(cluster, say))
    say("Starting the script with fixed seeds")
    try:
        original = bench.start_original("gc" in top.waste, top.stats.step_s)
    except OutOfTime:
        raise RunFailed(TOO_SMALL) from None
    assert original.run
    original.run.waste = top.waste
    script = Script(Diagnosis(result), survey, original.run, original.setups, original.run, exact)
    script.draws_from = {name for record in original.records for name in record["draws_from"]}
    found = search.Search(bench, script, original)
    found.run()
    texts = edits.applied(
        [each for offer in found.kept.values() for each in offer.changes if not isinstance(each, str)]
    )
    text = patch.unified(texts)
    head: dict[str, Any] = dict(result) | {"study": STUDY, "experiments": found.experiments}
    tuned = Tuned(
        **head,
        outcomes=list(found.outcomes.values()),
        checks=found.checks.shown if found.kept else {},
        patch=patch.shown(texts),
        patch_folder=shown_path(str(patch.root(list(texts)))),
        command=cluster.program.plus(found.best.arguments).shown(),
        extra_warmup_s=found.extra_warmup_s,
        crossed_epoch=original.records[0]["crossed"] if script.setup.loading else None,
        diagnosis=result,
    )
    return tuned, text if found.kept else None


def try_arguments(cluster: Cluster, budget: Budget, ideas: list[list[str]], parameters: dict[str, Any]) -> Tuned:
    with budget.aside():
        (load := Load(cluster, say)).look()
        launch = start_launches(cluster, budget, None, say).top
        blank = blank_result(STUDY, launch, parameters)
    bench, versions, outcomes, failures = Bench(launch, 1, 1, load), [Version("as it is")], [], []
    try:
        bench.adopt(versions[0], launch)
        names = [harmless.command(words).shown for words in ideas]
        for number, (words, name) in enumerate(zip(ideas, names, strict=True), 1):
            name += f" (idea {number})" * (names.count(name) > 1 or harmless.HIDDEN in name)
            say(f"Starting the script with {name}")
            try:
                bench.start(version := Version(name, arguments=words))
                versions.append(version)
            except (Crashed, Ended, Hung) as failure:
                failures.append(f"With {name}: {failure}")
                outcomes.append(Outcome(id=name, title=name, status="rejected", why=f"It failed: {last_line(failure)}"))
        if len(versions) == 1:
            raise RunFailed("\n".join(failures))
        seconds = min(0.8 * budget.left(), search.PROOF_S / 2 * len(versions))
        block_s = min(search.PROOF_BLOCK_S, seconds / 8 / len(versions))
        proof = bench.compare(versions, block_s, seconds, search.is_narrow, proof=True)
    except OutOfTime:
        raise RunFailed(TOO_SMALL) from None
    blank.experiments[PROOF] = proof
    return Tuned(**dict(blank), outcomes=outcomes, command=cluster.program.shown())
