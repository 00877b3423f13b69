"""Finds the table of an nccl-tests run in a log."""

import re

from scalelab.answers.harmless import printable
from scalelab.explain.record import Evidence, Parts, quoted
from scalelab.links.nccl_tests import ROW_START, Parser

ONLY_NCCLS = re.compile(r" ?(?:[^\s#]++ )*?NCCL ")  # a line without a piece of a table before NCCL's message


class NcclTests:
    def __init__(self) -> None:
        self.parser = Parser()
        self.seen = False

    def feed(self, first: int, text: str) -> None:
        self.seen = self.seen or "busbw" in text or bool(first == 1 and ROW_START.search(text[: 2**16]))
        for number, line in enumerate(text.split("\n") if self.seen else [], first):
            if not ONLY_NCCLS.match(line):
                self.parser.feed(number, line)

    def result(self) -> Parts:
        tests = self.parser.tests()
        if not tests:
            return []
        test = tests[0]
        facts = {
            "rows": len(test.rows),
            "busbw_gb_s": test.busbw_gb_s,
            "avg_busbw_gb_s": test.average_gb_s,
            "latency_us": test.latency_us,
            "smallest_row": test.rows[0]._asdict(),
            "largest_row": test.rows[-1]._asdict(),
            "ranks": test.ranks,
            "hosts": test.hosts,
            "card": test.card and printable(test.card.strip(), 60),
            "collective": test.collective,
            "tables": len(tests),
        }
        quotes = {topic: quoted(*line) for topic, line in test.lines.items()}
        return [Evidence(kind="nccl-tests", facts=facts, quotes=quotes, details={"rows": test.rows[-200:]})]
