"""One run of one study: its checked parameters, its machine, and the result that its experiments fill."""

from collections.abc import Mapping
from typing import Any

from scalelab.errors import BadInput
from scalelab.results.arguments import refuse_unknown, validated
from scalelab.results.format import Experiment, new_result
from scalelab.results.privacy import scrub
from scalelab.studies.catalog import PROFILES, module_of
from scalelab.timing.machine import describe_machine
from scalelab.timing.pool import Site, Unavailable, worker_pool
from scalelab.timing.rounds import run_rounds
from scalelab.timing.setting import Setting
from scalelab.timing.telemetry import UTILIZATION_BLOCK_S

SLOW_ROUNDS = 4  # for experiments whose blocks must be long


def parameter_names(study: str) -> list[str]:
    return list(module_of(study, "studies").Parameters.model_fields)


class Session:
    """Creating one checks everything and measures nothing. A parameter of None takes the profile's value."""

    def __init__(self, study: str, profile: str, given: Mapping[str, Any]) -> None:
        if profile not in PROFILES:
            raise BadInput(f"profile cannot be {profile!r}: the profiles are {', '.join(PROFILES)}.")
        refuse_unknown(given, parameter_names(study), study)
        given = {name: value for name, value in given.items() if value is not None}
        module = module_of(study, "studies")
        self.machine = describe_machine(given.get("device", "auto"))
        self.parameters = validated(module.Parameters, module.defaults(profile, self.machine) | given, study)
        self.parameters.check_against(self.machine)
        self.experiments = module.EXPERIMENTS
        self.result = new_result(study, profile, self.parameters.model_dump(mode="json"), self.machine)
        self.title = study

    def run(self, name: str) -> Experiment:
        """Measure an experiment, even if it has been measured before."""
        outer, self.title = self.title, f"{self.result.study}: {name}"
        try:
            with worker_pool():
                experiment: Experiment = self.experiments[name](self.parameters, self)
        finally:
            self.title = outer
        self.result.experiments[name] = experiment
        return experiment

    def need(self, name: str) -> Experiment:
        """An experiment that another builds on, measured now if it has not been."""
        return self.result.experiments.get(name) or self.run(name)

    def rounds(self, settings: list[Setting], rounds: int | None = None, block_s: float = 0) -> Experiment:
        """Measure settings side by side. `block_s` can only lengthen the blocks."""
        p = self.parameters
        return run_rounds(settings, self.title, rounds or p.rounds, max(block_s, p.block_s), p.timeout_s)

    def utilization_rounds(self, settings: list[Setting], blocks: int = 1) -> Experiment:
        """Fewer rounds, of blocks that are long enough for NVML to describe."""
        return self.rounds(settings, min(self.parameters.rounds, SLOW_ROUNDS), blocks * UTILIZATION_BLOCK_S)

    def call(self, function: Any, *args: Any, site: Site | None = None, processes: int = 1) -> Any:
        """Run a function in worker processes, so that this one never holds a model or a CUDA context."""
        with worker_pool() as pool:
            return pool.at(site).call(function, *args, processes=processes, timeout_s=self.parameters.timeout_s)[0]

    def lacks(self, site: Site) -> str:
        """Open a site. Returns why this machine cannot, or nothing."""
        with worker_pool() as pool:
            try:
                pool.at(site)
            except Unavailable as reason:
                return scrub(str(reason))
        return ""
