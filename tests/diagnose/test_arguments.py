"""What `diagnose_script` and its command make of their arguments. No script is started."""

import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import scalelab
from scalelab.answers import harmless
from scalelab.cli import cli
from scalelab.diagnose import experiment
from scalelab.harness.program import understand
from scalelab.sandbox import guard
from tests.diagnose.test_causes import ONE, stored


@pytest.fixture
def asked(monkeypatch):
    """The worker counts, the budget and the start-up limit of each diagnosis."""
    calls = []

    def diagnose(cluster, budget, counts, parameters):
        calls.append((counts, parameters["budget_s"], budget.startup_s))
        return SimpleNamespace(result=lambda: stored(ONE, {}))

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
        ("srun -n 8 python train.py", {}, "srun -n 1 scalelab diagnose"),
        ("sbatch -N 2 job.sh", {}, "Run scalelab there"),
        ("A=1", {}, "command is missing"),
        ("env -i python train.py", {}, "cannot follow -i"),
        ("python 'train.py", {}, "cannot be read"),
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
        (__file__, {"allow_hosts": "a.invalid,b.invalid"}, "one host each time"),
        (__file__, {"allow_hosts": ["a.invalid:http"]}, "allow_hosts` cannot be"),
        (__file__, {"writable": [3]}, "writable`? cannot be"),
    ],
)
def test_bad_input(asked, script, options, message):
    with pytest.raises(scalelab.BadInput, match=message):
        scalelab.diagnose_script(script, **options)


@pytest.mark.parametrize(
    ("typed", "words", "variables"),
    [
        (
            ["A=1", "env", "-u", "B", "C=x y", "sh", "-c", "D=2 x"],
            ["sh", "-c", "D=2 x"],
            {"A": "1", "B": None, "C": "x y"},
        ),
        (["A=1 sh run.sh \\\n --name 'a b'"], ["sh", "run.sh", "--name", "a b"], {"A": "1"}),
        (["sh run.sh | cat"], ["bash", "-c", "sh run.sh | cat"], {}),
        ([__file__, "lr=1"], [sys.executable, __file__, "lr=1"], {}),
    ],
)
def test_a_command_is_taken_as_it_is_typed(typed, words, variables):
    program = understand(typed[0], typed[1:], module=False)
    assert (program.words, program.variables) == (words, variables)


def test_the_shown_command_has_no_secrets_or_folders():
    typed = [
        "WANDB_API_KEY=s3cr3t",
        "sh",
        "/home/ada/run.sh",
        "--hf_token",
        "s3cr3t",
        "db.password=s3cr3t",
        "--max_tokens=9",
    ]
    assert understand(typed[0], typed[1:], module=False).shown() == (
        "WANDB_API_KEY=<secret> sh …/run.sh --hf_token <secret> db.password=<secret> --max_tokens=9"
    )


@pytest.mark.parametrize("lead", ["", "cd . && "])
@pytest.mark.parametrize(
    "given",
    [
        *(f"{name}=s3cr3t" for name in ("DB_PASS", "MYKEY", "TOKEN_HF", "+wandb.key", "db_pass", "--key-id")),
        *(f"{name} s3cr3t" for name in ("--db-pass", "--passphrase", "--token_value", "--api-keys", "--secret-access")),
        "--password 'a s3cr3t'",
        "--password=a,s3cr3t",
    ],
)
def test_a_secret_is_hidden_however_it_is_named_or_quoted(lead, given):
    program = understand(f"{lead}sh run.sh {given} --tokenizer gpt2 --num_key_value_heads 8", [], module=False)
    assert "s3cr3t" not in program.shown() and "--tokenizer gpt2 --num_key_value_heads 8" in program.shown()
    assert [secret for secret in harmless.command(program.typed).secrets if "s3cr3t" in secret]


def test_each_of_sruns_tasks_is_told_what_to_do(asked, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    for task in "03":
        monkeypatch.setenv("SLURM_PROCID", task)
        ended = CliRunner().invoke(cli, ["diagnose", "--out", str(tmp_path), __file__])
        assert "several copies of scalelab" in str(ended.exception)
    assert not asked


def test_without_the_kernels_guard_nothing_starts_unless_the_user_says_so(asked, monkeypatch):
    monkeypatch.setattr(guard, "missing", lambda: "it is switched off")
    with pytest.raises(scalelab.BadInput, match=r"cannot guard .*: it is switched off.*`unguarded`"):
        scalelab.diagnose_script(__file__)
    assert not asked
    scalelab.diagnose_script(__file__, unguarded=True)
    assert asked
