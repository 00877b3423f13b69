"""`explain_files`, and the explanation that it returns."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from scalelab import __version__
from scalelab.answers.answer import Answer, by_severity, paragraph
from scalelab.errors import BadInput
from scalelab.explain import (
    gpu_findings,
    hardware_findings,
    nccl_findings,
    p2p_test,
    post,
    profile_table,
    questions,
    speed_findings,
    speeds,
    trace_findings,
)
from scalelab.explain.files import expanded, find
from scalelab.explain.reading import read_file
from scalelab.explain.record import Evidence, printable
from scalelab.results.findings import Finding
from scalelab.results.format import Stored
from scalelab.results.paths import PathLike
from scalelab.results.words import plural

# What each kind of evidence says on its own.
ALONE = {
    "timings": speed_findings.table,
    "training-log": speed_findings.logs,
    "p2p-test": p2p_test.findings,
    "profile-table": profile_table.findings,
    "gpu-log": gpu_findings.gpu_log,
    "gpu-screen": gpu_findings.screen,
    "question": questions.findings,
}


class Readings(Stored):
    files: list[Evidence]  # a file that holds several kinds has several in a row, under one name


def explain_files(paths: PathLike | Sequence[PathLike], *, column: str | None = None) -> "Explanation":
    """Read logs, traces and tables together. A path may be a folder, a glob, or "-" for standard input.

    `column` is the header of the timings to read, in tables that have several.
    """
    if not isinstance(column, str | None):
        raise BadInput(f"`column` is a header's text, and not {column!r}.")
    given: list[Any] = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise BadInput(f"Give a file, a folder or a list of them to explain, and not {paths!r}.")
    files = {path: (name, error) for each in given for match in expanded(each) for path, name, error in find(match)}
    found: list[Evidence] = []
    named: dict[str, str] = {}
    for path, (name, error) in files.items():
        name = printable(name) or "."
        name += f" ({len(named) + 1})" if name in named else ""
        named[name] = path
        for evidence in [Evidence(kind="unknown", error=error)] if error else read_file(path, column):
            found.append(evidence.model_copy(update={"name": name}))
    if all(evidence.error for evidence in found):
        reasons = [f"{printable(named[each.name])}: {each.error}" for each in found[:20]]
        raise BadInput("\n".join(reasons))
    if column and not any(each.kind == "timings" or "`column`" in each.error for each in found):
        raise BadInput("`column` chooses among a timing table's columns, but these files hold no such table.")
    speeds.compare([each for each in found if each.kind == "training-log"])
    return Explanation(Readings(scalelab=__version__, study="explanation", files=found), named)


def _findings(files: list[Evidence]) -> list[Finding]:
    def of(kind: str) -> list[Evidence]:
        return [each for each in files if each.kind == kind]

    nvlinked = nccl_findings.nvlinked(of("topology"))
    found = list(nccl_findings.findings(of("nccl-log"), nvlinked))
    found += [finding for each in of("nccl-tests") for finding in hardware_findings.nccl_tests(each, nvlinked)]
    quoted = {quote.file for finding in found for quote in finding.quotes if quote.text.startswith("GPU0")}
    if len(of("topology")) > len(names := {each.name for each in of("topology")}):
        message = f"{', '.join(sorted(names))}: there are {len(of('topology'))} topologies, read as different machines."
        found.append(Finding("several-machines", "info", message, ""))
    for each in of("topology"):  # one that strengthened another finding needs none of its own
        found += hardware_findings.topology(each) if each.name not in quoted else []
    found += [finding for job in trace_findings.trace_jobs(of("trace")) for finding in trace_findings.traces(job)]
    found += [finding for kind, find in ALONE.items() for each in of(kind) for finding in find(each)]
    if of("prose"):
        found.insert(0, post.finding(of("prose"), has_series=any(each.series() for each in files)))
    for each in of("unknown"):
        found.append(
            Finding("unreadable-file", "warning", f"{each.name}: {each.error}".replace("`column`", "--column"), "")
        )
    return by_severity(found)


def _facts(parts: list[Evidence]) -> dict[str, Any]:
    """Of a whole file. The first part's win, but a speed-up must be that of every part that has one."""
    facts = {name: value for each in reversed(parts) for name, value in each.facts.items()}
    if len(timed := [each.facts for each in parts if each.facts.get("series")]) > 1:
        facts["series"] = [series for each in timed for series in each["series"]]
        if any(each["speedup"] and abs(each["speedup"] / (facts["speedup"] or 1e-9) - 1) > 0.05 for each in timed):
            facts |= {"speedup": None, "efficiency": None}
    return facts


def _where(evidence: Evidence) -> str:
    return evidence.kind + f" from line {evidence.line}" * bool(evidence.line)


class Explanation(Answer):
    STORED, PARTS = Readings, ("findings", "figures", "files")

    def __init__(self, result: Readings, paths: dict[str, str] | None = None) -> None:
        super().__init__(result)
        self._paths = paths or {}  # they are not stored, so that a page can be shared
        self.findings = _findings(result.files)

    def _files(self) -> list[list[Evidence]]:
        return [list(parts) for _, parts in groupby(self.result.files, lambda each: each.name)]

    def as_dict(self) -> dict[str, Any]:
        files = [
            {
                "path": self._paths.get(main.name, main.name),
                "kind": main.kind,
                "facts": _facts([main, *more]),
                "also": [each.kind for each in more],
                "parts": [{"kind": each.kind, "line": each.line, "facts": each.facts} for each in (main, *more)],
                "error": main.error or None,
            }
            for main, *more in self._files()
        ]
        return {"files": files, "findings": [finding.as_dict() for finding in self.findings]}

    def _heading(self) -> tuple[str, str, str]:
        files, counts = self._files(), Counter(each.severity for each in self.findings if each.severity != "info")
        tally = " and ".join(plural(count, level) for level, count in counts.items()) or "no problem"
        title = f"What does {files[0][0].name} say?" if len(files) == 1 else f"What do these {len(files)} files say?"
        return f"A scalelab explanation: {tally}", title, "".join(finding.message for finding in self.findings[:1])

    def __str__(self) -> str:
        lines = []
        for finding in self.findings:
            lines.append(paragraph(f"{finding.severity.capitalize()} ({finding.id}): {finding.message}", "  "))
            lines += [f"    {quote}" for quote in finding.quotes]
            if finding.remedy:
                remedy, *form = finding.remedy.split("\n")
                lines += [paragraph(f"  Remedy: {remedy}", "  "), *(f"    {line}" for line in form)]
            lines.append("")
        read = [f"  {parts[0].name}: {', '.join(map(_where, parts))}" for parts in self._files()]
        read = read if len(read) <= 12 else [*read[:10], f"  and {len(read) - 10} more files"]
        return "\n".join([*lines, "Read:", *read])

    def _show_findings(self, display: Any) -> None:
        for finding in self.findings:
            remedy, _, form = finding.remedy.partition("\n")
            display.show_findings([replace(finding, remedy="") if form else finding])
            if form:
                display.show_html(display.box(remedy) + display.code(form), finding.remedy)

    def _show_figures(self, display: Any) -> None:
        from scalelab.explain.figures import figures

        display.show_panels(figures(self.result.files), "These files hold nothing to plot.")

    def _show_files(self, display: Any) -> None:
        def text(value: Any) -> str:
            if isinstance(value, dict):
                return ", ".join(f"{key} {text(each)}" for key, each in value.items())
            if isinstance(value, list):
                return ", ".join(map(text, value))
            return f"{value:.4g}" if isinstance(value, float) else str(value)

        for each in self.result.files:
            facts = [
                (name, "not stated" if value is None else printable(text(value)))
                for name, value in each.facts.items()
                if name != "series"
            ]
            display.show_table(
                facts or [("error", each.error)], ["fact", "value"], folded_under=f"{each.name}: {_where(each)}"
            )
