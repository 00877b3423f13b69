"""A link from measured all-reduces."""

import numpy as np

from scalelab.links.link import Link
from scalelab.results.format import Experiment
from scalelab.results.points import ok, select, step_times
from scalelab.results.stats import Estimate, NotMeasured, geometric


def fit_link(seconds_by_bytes: dict[float, float]) -> Link | None:
    """Fit two workers' all-reduces by relative error. None if their sizes do not separate latency from bandwidth."""
    from scipy.optimize import nnls  # slow to import

    sizes, times = np.array(list(seconds_by_bytes.items())).T
    terms = np.stack([1 / times, sizes / sizes.max() / times], axis=1)
    latency_s, largest_s = nnls(terms, np.ones(len(times)))[0].tolist()
    return Link(float(sizes.max()) / largest_s / 1e9, latency_s) if latency_s and largest_s else None


def transport_names(runs: Experiment) -> list[str]:
    return list({point.name: 0 for point in runs.points if point.workers > 1 and "message_bytes" in point.tags})


def fitted(runs: Experiment, name: str) -> tuple[Estimate, Estimate]:
    """A transport's latency in seconds and its bus bandwidth in bytes per second, fitted round by round."""
    times = {float(p.tags["message_bytes"]): step_times(p) for p in ok(select(runs, name))}
    fits = [fit_link({n: each[round_] for n, each in times.items()}) for round_ in next(iter(times.values()), [])]
    if len(times) < 2 or not all(fits):
        raise NotMeasured(f"For {name}, these message sizes do not separate latency from bandwidth.")
    return geometric(fit.latency_s for fit in fits if fit), geometric(1e9 * fit.gbytes_s for fit in fits if fit)
