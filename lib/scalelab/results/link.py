"""The model of a link: a latency, a bandwidth, and how much of an exchange the backward pass can hide."""

import numpy as np
from scipy.optimize import nnls

TCP_PAYLOAD = 1448 / 1514  # of an Ethernet frame; a link's rate counts the headers too


def bus_bytes(message_bytes: float, workers: int = 2) -> float:
    """What each worker sends in a ring all-reduce. Over the time taken, this is nccl-tests' bus bandwidth."""
    return 2 * (workers - 1) / workers * message_bytes


def send_s(message_bytes: float, mbit_s: float, workers: int = 2) -> float:
    """An all-reduce's time on the wire, over TCP at a link's nominal rate."""
    return bus_bytes(message_bytes, workers) / (mbit_s * 1e6 / 8 * TCP_PAYLOAD)


def step_s(compute_s: float, exchanges: int, exchange_s: float, hidden_s: float = 0) -> float:
    """A step with `exchanges` all-reduces, of each of which up to `hidden_s` runs behind computation."""
    return compute_s + exchanges * max(0.0, exchange_s - hidden_s)


def break_even_mbit_s(saved_s: float, exchanges: int, message_bytes: float) -> float:
    """The rate at which the exchanges, with none hidden, take just the time that a second worker saves."""
    return exchanges * send_s(message_bytes, 1) / saved_s


def fit_link(times_s: dict[float, float]) -> tuple[float, float]:
    """Fit time = latency + bus bytes / bandwidth, by relative error. Returns (latency_s, seconds per byte)."""
    sizes, times = np.array(list(times_s)), np.array(list(times_s.values()))
    latency_s, largest_s = nnls(np.stack([1 / times, sizes / sizes.max() / times], axis=1), np.ones(len(times)))[0]
    return float(latency_s), float(largest_s / sizes.max())
