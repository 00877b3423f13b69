"""The docs agree with the product."""

import re
from pathlib import Path

import pytest

import scalelab
from scalelab.diagnose.diagnosis import Diagnosis
from scalelab.studies import threads_processes

ROOT = Path(__file__).parents[1]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r'(?:\]\(|src=")([\w./-]*)(?:#([\w-]+))?[)"]', page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_quotes_stored_results():
    readme, tuning = (ROOT / "README.md").read_text("utf-8"), scalelab.load_answer(ROOT / "docs/example/tuning.json")
    quoted = "".join(re.findall(r"```console\n(.*?)```", readme, re.DOTALL))
    rehearsal = scalelab.load_answer(ROOT / "docs/example/rehearsal.json")
    printed = f"{Diagnosis(tuning.result.diagnosis)}\n{tuning}\n{rehearsal}".splitlines()
    assert quoted and not [line for line in quoted.splitlines() if line not in printed and not line.startswith("$")]
    [answer] = re.findall(r"^> (.*)", readme, re.MULTILINE)
    assert threads_processes.answer(scalelab.load_result("reference/threads-processes.json")).startswith(answer)


def test_the_docs_list_the_public_names():
    page = (ROOT / "docs" / "python.md").read_text("utf-8")
    first_cells = re.findall(r"^\| (.*?) \|", page.partition("\n## ")[0], re.MULTILINE)
    listed = re.findall(r"`(\w+)`", " ".join(first_cells))
    assert sorted(listed) == sorted(scalelab.__all__)
