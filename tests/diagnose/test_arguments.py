"""What `diagnose_script` and its command make of their arguments. No script is started."""

import pytest
from click.testing import CliRunner

import scalelab
from scalelab.cli import cli
from scalelab.diagnose import experiment
from tests.diagnose.test_causes import ONE, stored


@pytest.fixture
def asked(monkeypatch):
    """The worker counts, the budget and the start-up limit of each diagnosis."""
    calls = []

    def diagnose(cluster, budget, counts, parameters, say):
        calls.append((counts, parameters["budget_s"], budget.startup_s))
        return stored(ONE, {})

    monkeypatch.setattr(experiment, "diagnose", diagnose)
    return calls


@pytest.mark.parametrize(
    ("options", "understood"),
    [
        ({"workers": 16, "args": None, "writable": None}, ([1, 16], 120, 120)),
        ({"workers": "4,2", "budget_s": "30"}, ([2, 4], 30, 60)),
        ({"workers": (1,), "startup_s": "5", "writable": "."}, ([1], 120, 5)),
    ],
)
def test_an_argument_whose_meaning_is_plain_is_accepted(asked, options, understood):
    scalelab.diagnose_script(__file__, **options)
    assert asked == [understood]


def test_the_command_passes_its_options_on(asked, tmp_path, monkeypatch):
    monkeypatch.setattr("scalelab.answers.answer.Answer.report", lambda *_: "")
    options = ["--workers", "1,2,4", "--budget", "30", "--startup", "5", "--out", str(tmp_path)]
    assert CliRunner().invoke(cli, ["diagnose", *options, __file__, "--workers", "9"]).exit_code == 0
    assert asked == [([1, 2, 4], 30, 5)]


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("missing.py", {}, "no script missing.py"),
        (".", {}, "is a folder"),
        ("torchrun", {}, "without torchrun"),
        (None, {}, "script`? cannot be None"),
        (3, {"module": True}, "script`? cannot be 3"),
        ("a/b.py", {"module": True}, "not a module's name"),
        (__file__, {"workers": [0, 2]}, "workers`? cannot be .*greater than or equal to 1"),
        (__file__, {"workers": 2.5}, "workers`? cannot be 2.5"),
        (__file__, {"workers": 5000}, "`workers` goes up to 4,096"),
        (__file__, {"budget_s": float("nan")}, "budget_s`? cannot be nan"),
        (__file__, {"budget_s": float("inf")}, "budget_s`? cannot be inf"),
        (__file__, {"budget_s": None, "startup_s": 5}, "budget_s`? cannot be None"),
        (__file__, {"startup_s": "soon"}, "startup_s`? cannot be 'soon'"),
        (__file__, {"args": "--lr 1"}, "args`? cannot be .*list"),
        (__file__, {"args": 3}, "args`? cannot be 3"),
        (__file__, {"writable": ["missing"]}, "no such folder"),
        (__file__, {"writable": [3]}, "writable`? cannot be"),
    ],
)
def test_bad_input(asked, script, options, message):
    with pytest.raises(scalelab.BadInput, match=message):
        scalelab.diagnose_script(script, **options)
