"""The views of a study's experiment: the general ones, and what a shipped study adds."""

from collections.abc import Iterator

from scalelab.report.views import Views
from scalelab.results.format import load_study
from scalelab.results.paths import REFERENCE
from scalelab.results.words import sentence, sentences
from scalelab.studies.verdicts import module_of, shipped_name


class StudyViews(Views):
    def explain(self) -> None:
        """Show what no general view can of a shipped study's experiment, such as a fitted model. Otherwise, bars."""
        own = getattr(module_of(self.result.study), "EXPLAINED", {}).get(self.name)
        if not own:
            self.bars()
        elif self.runs.points:
            self.say(*sentences(lambda: " ".join(map(sentence, filter(None, own(self))))))

    def and_reference(self) -> Iterator["StudyViews"]:
        """This experiment and then, for a shipped study on a CPU, the same from its stored GPU run."""
        study = "" if self.result.machine.gpus else shipped_name(self.result.study)
        if not study or {*self.values("status")} - {"skipped"}:
            yield self
        if study:
            stored = load_study(REFERENCE, study)
            self.say(f"This needs a GPU to show in full, so a stored run on one {stored.machine.gpus[0].name} follows.")
            yield StudyViews(self.name, lambda: stored, "GPU reference:")
