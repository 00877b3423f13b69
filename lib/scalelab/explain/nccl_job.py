"""Joins the NCCL logs of one job's ranks, and works out which ranks share a machine or a card."""

from collections import defaultdict
from typing import Any, NamedTuple

from scalelab.explain.record import Evidence, Parts
from scalelab.results.findings import Finding, Severity


class Member(NamedTuple):
    host: str
    process: str
    rank: str
    size: str
    card: str
    communicator: str


class Job:
    def __init__(self, logs: Parts) -> None:
        self.logs = logs
        self.ranks = max(log.facts["ranks"] or 0 for log in logs)
        self.is_one_node = {log.facts["nodes"] for log in logs} - {None} == {1}  # as NCCL counts
        self.quotes = {topic: log.cite(topic)[0] for log in reversed(logs) for topic in log.quotes}
        # The ranks of the largest communicator.
        self.members = [Member(*init) for init in self.detail("inits") if int(init[3]) == self.ranks]

    def detail(self, name: str) -> list[Any]:
        return [each for log in self.logs for each in log.details.get(name, [])]

    def has(self, *topics: str) -> list[str]:
        return [topic for topic in topics if topic in self.quotes]

    def finding(
        self, name: str, severity: Severity, message: str, remedy: str, *topics: str, topology: Evidence | None = None
    ) -> Finding:
        quotes = tuple(self.quotes[topic] for topic in self.has(*topics))
        return Finding(name, severity, message, remedy, quotes=quotes + (topology.cite("0") if topology else ()))


def jobs(logs: Parts) -> list[Job]:
    """Files belong together if they hold different ranks of a communicator, by its id or, before 2.16, by its size."""
    found = []
    latest: dict[str, tuple[Parts, set[str]]] = {}  # by communicator, a job's logs and their ranks
    for log in logs:
        own = Job([log])
        keys = {each.communicator or each.size for each in own.members} or own.has("timeout")
        mine = {each.rank for each in own.members} or {each[0] for each in own.detail("timeouts")}
        together, ranks = next((latest[key] for key in keys if key in latest), ([], set()))
        if not together or ranks & mine:
            together = []
            ranks = set()
            found.append(together)
        together.append(log)
        ranks |= mine
        latest |= dict.fromkeys(keys, (together, ranks))
    return list(map(Job, found))


def _machines(job: Job) -> dict[str, str]:
    """By host name. Two names with one address are one machine; one name with two addresses may not be."""
    addresses = defaultdict(set)
    for host, address in job.detail("addresses"):
        addresses[host].add(address)
    hosts = {each[0] for each in job.detail("inits") + job.detail("sockets")}
    return {host: min(addresses[host], default=host) for host in hosts if host and len(addresses[host]) < 2}


def why_one_machine(job: Job) -> str:
    """The proof that a socket joins two ranks of one machine. Host names alone cannot prove the opposite."""
    addresses = [each for _, each in job.detail("addresses")]
    machines = _machines(job)
    everyone = len({each.rank for each in job.members}) == job.ranks > 1
    places = {machines.get(each.host) for each in job.members}
    if addresses and all(each.startswith("127.") or each == "::1" for each in addresses):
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


def shares_a_card(job: Job) -> bool:
    machines = _machines(job)
    first: dict[object, Member] = {}
    for each in job.members:
        if each.card and each.host in machines:
            other = first.setdefault((machines[each.host], each.card, each.communicator), each)
            if other.rank != each.rank and other[:2] != each[:2]:
                return True
    return False
