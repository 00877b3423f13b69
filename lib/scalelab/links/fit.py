"""A link from measured all-reduces."""

import numpy as np

from scalelab.links.link import Link


def fit_link(seconds_by_bytes: dict[float, float]) -> Link | None:
    """Fit two workers' all-reduces by relative error. None if their sizes do not separate latency from bandwidth."""
    from scipy.optimize import nnls  # slow to import

    sizes, times = np.array(list(seconds_by_bytes.items())).T
    terms = np.stack([1 / times, sizes / sizes.max() / times], axis=1)
    latency_s, largest_s = nnls(terms, np.ones(len(times)))[0].tolist()
    return Link(float(sizes.max()) / largest_s / 1e9, latency_s) if latency_s and largest_s else None
