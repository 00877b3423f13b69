"""Joins the NCCL logs of one job's ranks, and works out which ranks share a machine or a GPU."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from scalelab.explain.record import Cited, Parts


class Member(NamedTuple):
    host: str
    process: str
    rank: str
    size: str
    gpu: str
    communicator: str


class NcclJob:
    def __init__(self, logs: Parts) -> None:
        self.logs = logs
        self.ranks = max(log.facts["ranks"] or 0 for log in logs)
        self.is_one_node = {log.facts["nodes"] for log in logs} - {None} == {1}  # as NCCL counts
        self.topics = {topic: log.cite(topic) for log in reversed(logs) for topic in log.quotes}
        # The ranks of the largest communicator.
        self.members = [Member(*init) for init in self.detail("inits") if int(init[3]) == self.ranks]
        self.timeouts = {row[-5]: row[-4:] for row in reversed(self.detail("timeouts"))}  # each rank's first

    def detail(self, name: str) -> list[Any]:
        return [each for log in self.logs for each in log.details.get(name, [])]

    def has(self, *topics: str) -> list[str]:
        """Those that it has. A text may name several, parted by a bar."""
        return [topic for topic in "|".join(topics).split("|") if topic in self.topics]

    def cite(self, *topics: str) -> Cited:
        return tuple(dict.fromkeys(quote for topic in self.has(*topics) for quote in self.topics[topic]))


def jobs(logs: Parts) -> list[NcclJob]:
    """Files belong together if they hold different ranks of a communicator, by its id or, before 2.16, by its size."""
    together: list[Parts] = []
    latest: dict[str, tuple[Parts, set[str]]] = {}  # by communicator, a job's logs and their ranks
    for log in logs:
        alone = NcclJob([log])
        keys = {each.communicator or each.size for each in alone.members} or alone.has("timeout")
        own_ranks = {each.rank for each in alone.members} or set(alone.timeouts)
        job, ranks = next(filter(None, map(latest.get, keys)), ([], set()))
        if not job or ranks & own_ranks:
            job = []
            ranks = set()
            together.append(job)
        job.append(log)
        ranks |= own_ranks
        latest |= dict.fromkeys(keys, (job, ranks))
    return list(map(NcclJob, together))


def _machines(job: NcclJob) -> dict[str, str]:
    """By host name. Two names with one address are one machine; one name with two addresses may not be."""
    addresses = defaultdict(set)
    for host, *_, address in job.detail("addresses"):
        addresses[host].add(address)
    hosts = {each[0] for each in job.detail("inits") + job.detail("sockets")}
    return {host: min(addresses[host], default=host) for host in hosts if host and len(addresses[host]) < 2}


def why_one_machine(job: NcclJob) -> str:
    """The proof that a socket joins two ranks of one machine. Host names alone cannot prove the opposite."""
    addresses = [address for *_, address in job.detail("addresses")]
    machines = _machines(job)
    everyone = len({each.rank for each in job.members}) == job.ranks > 1
    places = {machines.get(each.host) for each in job.members}
    if addresses and all(re.match(r"127\.|::1$", each) for each in addresses):
        return "the ranks meet at the loopback address"
    if everyone and len(addresses) >= job.ranks and len(set(addresses)) == 1:
        return "all ranks have the same address"
    if job.is_one_node:
        return "NCCL itself counts one node"
    if everyone and len(places) == 1 and None not in places:
        return "all ranks have the same host name"
    ends = defaultdict(set)
    for host, *process, pair, direction in job.detail("sockets"):
        ends[machines.get(host), pair, direction].add((host, *process))
    for machine, pair, direction in list(ends):
        if machine and direction == "send" and ends[machine, pair, "receive"] - ends[machine, pair, "send"]:
            return "both ends of a connection are on one host"
    return ""


def shares_a_gpu(job: NcclJob) -> bool:
    machines = _machines(job)
    first: dict[object, Member] = {}
    for each in job.members:
        other = first.setdefault((machines.get(each.host), each.gpu, each.communicator), each)
        if each.gpu and each.host in machines and other.rank != each.rank and other[:2] != each[:2]:
            return True
    return False
