"""Stands in for a rate-limited link where the machine allows no real one."""

import time

from scalelab.links.link import over_tcp
from scalelab.strategies.job import BucketHook, Worker
from scalelab.timing.clock import Clock


def emulated_link(worker: Worker, mbit_s: float) -> BucketHook:
    """Buckets leave one at a time, while the backward pass goes on. The last waits for what is still to be sent.

    A wait in each bucket's callback would stop the backward pass, because NCCL runs those at once. The clock tells
    when a GPU really had each bucket, which can be long after Python handed it over.
    """
    link = over_tcp(mbit_s)
    clock = Clock(worker.stream)
    queued_s: list[float] = []

    def send(message_bytes: float, last: bool) -> None:
        clock.mark("bucket")
        queued_s.append(link.all_reduce_s(message_bytes))
        if last:
            worker.synchronize()
            left_s = queued_s[0]
            for (_, gap_s), own_s in zip(clock.spans(), queued_s[1:], strict=True):
                left_s = max(0.0, left_s - gap_s) + own_s
            clock.marks.clear()
            queued_s.clear()
            time.sleep(left_s)

    return send
