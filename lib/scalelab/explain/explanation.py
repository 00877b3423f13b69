"""`explain_files`, and the explanation that it returns."""

import os
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from scalelab import __version__
from scalelab.answers.answer import Answer, by_severity, paragraph
from scalelab.answers.harmless import printable
from scalelab.errors import BadInput
from scalelab.explain import (
    bandwidth_findings,
    gpu_findings,
    lightning_profile,
    nccl_findings,
    out_of_memory,
    p2p_test,
    pace_findings,
    post,
    profile_table,
    questions,
    run_series,
    series,
    speed_findings,
    topology_findings,
    trace_findings,
)
from scalelab.explain.files import HOST_IN_NAME, expanded, named
from scalelab.explain.reading import read_file
from scalelab.explain.record import Evidence, Facts, Parts
from scalelab.report import display
from scalelab.results.findings import Finding
from scalelab.results.format import Stored, six_digits
from scalelab.results.paths import PathLike

# What each kind of evidence says on its own.
ALONE = {
    "timings": speed_findings.table,
    "training-log": speed_findings.logs,
    "out-of-memory": out_of_memory.findings,
    "p2p-test": p2p_test.findings,
    "profile-table": profile_table.findings,
    "gpu-log": gpu_findings.gpu_log,
    "gpu-screen": gpu_findings.screen,
    "question": questions.findings,
}


class Readings(Stored):
    files: Parts  # a file that holds several kinds has several in a row, under one name


def explain_files(paths: PathLike | Sequence[PathLike], *, column: str | None = None) -> "Explanation":
    """Read logs, traces and tables together. A path may be a folder, a glob, or "-" for standard input.

    `column` is the header of the timings to read, in tables that have several.
    """
    if not isinstance(column, str | None):
        raise BadInput(f"`column` is a header's text, and not {column!r}.")
    given: Any = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise BadInput(f"Give a file, a folder or a list of them to explain, and not {paths!r}.")
    names = {path: name for each in given for match in expanded(each) for path, name in named(match).items()}
    parts: Parts = []
    path_by_name: dict[str, str] = {}
    for path, name in names.items():
        name = printable(re.sub(HOST_IN_NAME, "", name)) or "."
        if name in path_by_name:
            name += f" ({len(path_by_name) + 1})"
        path_by_name[name] = path
        for part in read_file(path, column):
            part.name = name
            parts.append(part)
    if all(part.error for part in parts):
        raise BadInput("\n".join(f"{printable(path_by_name[part.name])}: {part.error}" for part in parts[:20]))
    if column and not any(part.kind == "timings" or "`column`" in part.error for part in parts):
        raise BadInput("`column` chooses among a timing table's columns, but these files hold no such table.")
    run_series.compare([part for part in parts if part.kind == "training-log"])
    return Explanation(Readings(scalelab=__version__, study="explanation", files=parts), path_by_name)


def _findings(parts: Parts) -> list[Finding]:
    by_kind = defaultdict(list)
    for part in parts:
        by_kind[str(part.kind)].append(part)
    nvlinked = topology_findings.nvlinked(by_kind["topology"])
    logs = by_kind["training-log"]
    findings = [finding for each in by_kind["lightning-profile"] for finding in lightning_profile.findings(each, logs)]
    findings += [post.finding(each, any(map(Evidence.series, parts))) for each in by_kind["prose"]]
    findings += nccl_findings.findings(by_kind["nccl-log"], nvlinked)
    for each in by_kind["nccl-tests"]:
        findings += bandwidth_findings.nccl_tests(each, nvlinked)
    findings += topology_findings.topologies(by_kind["topology"], {quote for each in findings for quote in each.quotes})
    for job in trace_findings.trace_jobs(by_kind["trace"]):
        findings += trace_findings.findings(job)
    findings += [finding for kind, find in ALONE.items() for each in by_kind[kind] for finding in find(each)]
    for each in logs:
        findings += pace_findings.of_file(each, is_alone=len(logs) == 1)
    for each in by_kind["unknown"]:
        message = f"{each.name}: {each.error}".replace("`column`", "--column")
        findings.append(Finding("unreadable-file", "warning", message, ""))
    return by_severity(sorted(findings, key=lambda each: each.id == "cannot-tell"))


def _facts(parts: Parts) -> Facts:
    """Of a whole file. The first part's win, but the series are those of all parts."""
    facts = dict(ChainMap(*(each.facts for each in parts)))
    every = [each for part in parts for each in part.series()]
    return facts | series.facts(every) if every else facts


def _where(evidence: Evidence) -> str:
    return evidence.kind + f" from line {evidence.line}" * bool(evidence.line)


def _text(fact: object) -> str:
    return "not stated" if fact is None else printable(re.sub(r"[][{}']", "", str(six_digits(fact))))


class Explanation(Answer):
    STORED = Readings
    PARTS = ("findings", "figures", "files")

    def __init__(self, result: Readings, paths: dict[str, str] | None = None) -> None:
        super().__init__(result)
        self._paths = paths or {}  # they are not stored, so that a page can be shared
        self._files = [list(parts) for _, parts in groupby(result.files, lambda each: each.name)]
        self.findings = _findings(result.files)

    def as_dict(self) -> Facts:
        files = [
            {
                "path": self._paths.get(main.name, main.name),
                "kind": main.kind,
                "facts": _facts([main, *more]),
                "also": [each.kind for each in more],
                "parts": [{"kind": each.kind, "line": each.line, "facts": each.facts} for each in (main, *more)],
                "error": main.error or None,
            }
            for main, *more in self._files
        ]
        return {"files": files, "findings": [finding.as_dict() for finding in self.findings]}

    def _heading(self) -> tuple[str, str, str]:
        files = len(self._files)
        title = f"What does {self.result.files[0].name} say?" if files == 1 else f"What do these {files} files say?"
        return "A scalelab explanation", title, self.findings[0].message if self.findings else ""

    def __str__(self) -> str:
        lines = []
        for finding in self.findings:
            lines.append(paragraph(f"{finding.severity.capitalize()} ({finding.id}): {finding.message}", "  "))
            lines += [f"    {quote}" for quote in finding.quotes]
            if finding.remedy:
                remedy, *form = finding.remedy.split("\n")
                lines.append("\n    ".join([paragraph(f"  Remedy: {remedy}", "  "), *form]))
            lines.append("")
        read = [f"  {parts[0].name}: {', '.join(map(_where, parts))}" for parts in self._files]
        if len(read) > 12:
            read[10:] = [f"  and {len(read) - 10} more files"]
        return "\n".join([*lines, "Read:", *read])

    def _show_findings(self) -> None:
        for finding in self.findings:
            remedy, _, form = finding.remedy.partition("\n")
            display.show_findings([replace(finding, remedy="") if form else finding])
            if form:
                display.show_html(display.box(remedy) + display.code(form), finding.remedy)

    def _show_figures(self) -> None:
        from scalelab.explain.figures import figures

        display.show_panels(figures(self.result.files), "These files hold nothing to plot.")

    def _show_files(self) -> None:
        for each in self.result.files:
            facts = [(name, _text(value)) for name, value in each.facts.items() if name != "series"]
            display.show_table(
                facts or [("error", each.error)], ["fact", "value"], folded_under=f"{each.name}: {_where(each)}"
            )
