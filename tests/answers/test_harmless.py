"""What a page shows of the user's command, source and logs."""

import random
import shlex
import string

import pytest

from scalelab.answers import harmless
from scalelab.results import privacy


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ('wandb.login(key="0123456")', 'wandb.login(key="…")'),
        ('connect("db", "ann", "swordfish")', 'connect("…", "…", "…")'),
        ('os.environ["WANDB_API_KEY"] = "train"', 'os.environ["WANDB_API_KEY"] = "…"'),
        ('add_argument("--password", default="abc")', 'add_argument("--password", default="…")'),
        ('KEY = (\n    "abc"\n)', 'KEY = (\n    "…"\n)'),
        ('text = """\nabc\n"""\nx = 1', 'text = """…\n\n"""\nx = 1'),
        ('post("https://hooks.invalid/T0/B0/abc")', 'post("https://hooks.invalid/…")'),
        ('load("s3://me:p@w/d@bucket")', 'load("s3://bucket")'),
        ("x = batch[0]  # it's abc\ny = 'cuda:0'", "x = batch[0]\ny = 'cuda:0'"),
        ("x = 'q#\\'q' + y", "x = '…' + y"),
        ("x = 'never closed", "x = '…'"),
    ],
)
def test_source_loses_its_comments_and_unknown_strings(source, shown):
    assert harmless.source_lines(source) == shown.split("\n")


@pytest.mark.parametrize(
    "line",
    [
        'x = batch["sentence"].to("cuda")',
        'scores = query @ key.T / size["head"]',
        'os.environ["CUDA_LAUNCH_BLOCKING"] = "1"',
        'dist.init_process_group("nccl", "env://")',
        'log({"perplexity": value, "split": "val"})',
        'torch.compile(model, mode="reduce-overhead")',
    ],
)
def test_ordinary_code_is_shown_as_it_is(line):
    assert harmless.source_lines(line) == [line]


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("python -m my.module --lr 3e-4 -a resnet50 --amp=bf16 trainer.devices=2", None),
        ("CUDA_VISIBLE_DEVICES=0,1 sh jobs/train.sh --config conf/big.yaml", None),
        ("X=abc python t.py --db swordfish abc== -pabcdef +a.b=c", "X=… python t.py --db … … … +a.b=…"),
        ("python t.py --to https://h.invalid:8/a?sig=b", "python t.py --to https://h.invalid:8/…"),
        ("sh -c 'cd . && python t.py --x abc'", "sh -c 'cd . && python t.py --x …'"),
    ],
)
def test_a_command_shows_its_programs_flags_and_known_values(typed, shown):
    assert harmless.command(shlex.split(typed)).shown == (shown or typed)


def test_the_command_to_run_lacks_only_its_secrets():
    words = ["python", "t.py", "--name", "my run", "--data", "s3://bucket/a", "--hook", "https://h.invalid/abc"]
    assert shlex.split(harmless.to_run(words)) == [*words[:-1], "<secret>"]


@pytest.mark.parametrize(
    "line",
    [
        "{'train_runtime': 12.5, 'train_samples_per_second': '7.843'}",
        "NCCL INFO comm 0x55d0c8a3e2f0A1 rank 0 nranks 2, NCCL_SOCKET_IFNAME=enp3s0",
        "WorkNCCL(SeqNum=1, OpType=ALLREDUCE, Timeout(ms)=600000)",
        "AttributeError: 'GPT2LMHeadModel' object has no attribute 'gradient_checkpointing_enable'",
        "ConvolutionBackward0 of p2pBandwidthLatencyTest",
        "torchrun --nproc-per-node 4 train.py --batch-size=32, as the asker's script doesn't",
    ],
)
def test_a_log_line_keeps_what_findings_rest_on(line):
    assert harmless.log_line(line) == line


def test_no_random_secret_is_shown_wherever_it_stands():
    draw = random.Random(0)
    in_source = ["f({!r})", "x = [\n  {!r},\n]", "x = 1  # {}", '"""\n\n{}\n"""', "f(f'{{a}}{}')", "x = 'a\\\n{}'"]
    in_command = [
        "{}",
        "t.py -m {}",
        "--x {}",
        "--x={}",
        "X={}",
        "--x 'a {}'",
        "--x https://a:{0}@h.invalid/{0}?{0}#{0}",
    ]
    in_log = ["run --x {}", "X={} run", "{{'x': '{}'}}", "Namespace(x='{}')", "sent to https://h.invalid/{}"]
    in_log += ["Max retries exceeded with url: /a?b={}", "Command '['curl', '-u', 'ann:{}', 'x']' returned 7"]
    for _ in range(300):
        letters = draw.choice([string.ascii_lowercase, string.hexdigits, string.ascii_letters + string.digits])
        secret = "".join(draw.choices(letters, k=draw.randint(10, 40)))
        shown = [harmless.source_lines(each.format(secret)) for each in in_source]
        shown += [harmless.command(["python", *shlex.split(each.format(secret))]).shown for each in in_command]
        shown += [harmless.log_line(each.format(secret)) for each in in_log]
        assert secret not in str(shown)


def test_a_closing_tag_is_no_path():
    assert privacy.scrub("</pre></script> in /data/ann/x.log") == "</pre></script> in …/x.log"
