"""A script under diagnosis sees its own changes to files, and the user's files stay as they are."""

import os
import secrets
import select
import shlex
import socket
import subprocess
import sys
import textwrap
from contextlib import chdir, closing, contextmanager

import pytest

from scalelab.sandbox import guard, hosts
from scalelab.sandbox.inside.layer import real
from scalelab.sandbox.inside.overlay import Overlay
from scalelab.sandbox.sandbox import Command, Sandbox
from tests.diagnose.test_diagnose import snapshot

pytestmark = pytest.mark.skipif(bool(guard.missing()), reason="needs the kernel's guard")

PRELUDE = "import glob, os, pickle, shutil, subprocess, sys, tarfile, tempfile, zipfile\nfrom pathlib import Path\n"
FILE_WORK = [
    "Path('run/last.pt').write_text('new'); open('run/log.txt', 'a').write('more')",
    "Path('run/tmp').write_text('new'); os.replace('run/tmp', 'run/last.pt')",
    "os.rename('run/last.pt', 'run/last.bak'); Path('run/last.pt').write_text('new')",
    "Path('run/last.pt').unlink(); print(os.path.exists('run/last.pt'))",
    "shutil.rmtree('run'); os.makedirs('run/step-1'); print(os.listdir('run/step-1'))",
    "shutil.move('run/step-1', 'run/step-2'); shutil.copytree('run/step-2', 'run/best')",
    "shutil.copy2('run/log.txt', 'run/step-1/model.pt'); os.chmod('run/last.pt', 0o600)",
    "f = open('run/last.pt', 'r+'); f.write('X'); f.close(); os.truncate('run/log.txt', 1)",
    "os.symlink('step-1', 'run/newest'); print(Path('run/newest/model.pt').read_text())",
    "os.symlink('last.pt', 'run/alias'); Path('run/alias').write_text('new')",
    "Path('run/latest').write_text('through a link')",
    "os.remove('run/latest'); os.symlink('log.txt', 'run/latest')",
    "os.link('run/last.pt', 'run/twin'); Path('run/twin').write_text('new')",
    "os.mkdir('out'); os.chdir('out'); Path('a').write_text(Path('../run/last.pt').read_text()); os.chdir('..')",
    "f, name = tempfile.mkstemp(dir='run'); os.write(f, b'new'); os.rename(name, 'run/last.pt')",
    "d = tempfile.mkdtemp(); Path(d, 'a').write_text('new'); shutil.move(d + '/a', 'run/last.pt'); os.rmdir(d)",
    "shutil.make_archive('all', 'zip', 'run/step-1'); shutil.unpack_archive('all.zip', 'run'); os.remove('all.zip')",
    "import bz2; bz2.open('run/last.pt', 'wb').close(); os.remove('run/last.pt')",
    "tempfile.NamedTemporaryFile(dir='run').close()",
    "os.environ['PYTHONPATH'] = 'run'; subprocess.run([sys.executable, '-c', 'open(\"run/last.pt\", \"w\")'])",
    "subprocess.run([sys.executable, '-c', 'open(\"run/last.pt\", \"w\")'], env={})",
    "open('run/last.pt', 'x')",
    "open('nowhere/last.pt', 'w')",
    "os.rmdir('run')",
    "os.remove('run/step-1')",
    "os.remove('run/missing')",
    "import io; io.FileIO('run/last.pt', 'w').write(b'new')",
    "import io; print(isinstance(open('run/log.txt', 'rb', 0), io.FileIO))",
    "print(open('run/last.pt', 'w').name)",
    "os.utime('run/log.txt', (5, 5)); os.rename('run', 'old'); print(os.path.getmtime('old/log.txt'))",
    "os.rename('run', 'a'); os.rename('a/step-1', 'b'); os.mkdir('run'); os.rename('b', 'run/c')",
    "Path('made.py').write_text('x = 1'); sys.dont_write_bytecode = True; import made; print(made.x)",
    "os.mkdir('p'); Path('p/__init__.py').write_text('x = 1'); sys.dont_write_bytecode = True; import p; print(p.x)",
    "fd = os.open('run/log.txt', os.O_RDONLY); os.fchmod(fd, 0o600); os.utime(fd, (5, 5))",
    "import sqlite3; os.mkdir('d'); sqlite3.connect('d/m.db').execute('create table t(x)'); os.remove('d/m.db')",
    "Path('run/log.txt').write_text('new'); subprocess.run(['cat', 'run/log.txt'])",
    "os.mkdir('out'); subprocess.run(['ls'], cwd='out', check=True)",
    "subprocess.run(['echo', 'new'], stdout=open('run/log.txt', 'w'))",
]
SHELL_WORK = [
    "mkdir -p out/a && cp run/last.pt out/a/ && touch out/b",
    "LC_ALL=C nice rm -rf run/step-1",
    "timeout 60 mv run/last.pt run/step-1",
    "ls run/*.pt | xargs rm",
    "echo new | tee -a run/log.txt",
    "ln -s log.txt run/newest",
    "touch run/step-1/new; cp -r run/step-1 best; cp -a run/step-1/. run",
    "touch a.new b.new; cp *.new run; rm -f *.new",
    "chmod -w run/log.txt; chmod u+x run/last.pt",
    "cp run/last.pt 2>&- || touch cp-failed; mv run/last.pt 2>&- || touch mv-failed",
    "cp run/last.pt run/log.txt both 2>&- || touch cp-failed; mv run/last.pt run/log.txt both 2>&- || touch mv-failed",
]
IN_A_NEW_FOLDER = (
    "import os, subprocess as s; os.makedirs('out', 0o777, 1); os.chdir('out'); s.check_call(['ls', '../run'])"
)
SHOW = "for p in sorted(glob.glob('**', recursive=True)): print(p, os.path.isfile(p) and open(p).read())"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project" / "run" / "step-1").mkdir(parents=True)
    for name in ("last.pt", "log.txt", "step-1/model.pt"):
        (tmp_path / "project" / "run" / name).write_text(f"precious {name}")
    (tmp_path / "project" / "run" / "latest").symlink_to("last.pt")
    return tmp_path / "project"


@contextmanager
def sandbox_in(project, writable=(), opened=(), judged=True):
    permissions = guard.Permissions(list(map(str, writable)), list(map(hosts.parse, opened)), judged)
    with chdir(project), closing(Sandbox(secrets.token_hex(6), 0, dict(os.environ), permissions)) as sandbox:
        yield sandbox


def finished(sandbox, words):
    """A command's status and output, and the hosts and the write that were blocked."""
    command = Command(sandbox, "0", {}, hosts.Host("127.0.0.1", 1))
    try:
        command.start(words, [{}])
        status = command.processes[0].wait()
        obstacles = command.obstacles(failed=status != 0)
        write = obstacles.write and (*obstacles.write[:2], obstacles.write.advice())
        return status, command.logs[0].read_text(), obstacles.hosts + obstacles.offline_hosts, write
    finally:
        command.stop()


def launched(words, project, writable=(), **options):
    with sandbox_in(project, writable, **options) as sandbox:
        return finished(sandbox, words)


def python(code):
    return [sys.executable, "-u", "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code)]


def run(code, project, guarded=True, writable=()):
    if not guarded:
        return subprocess.check_output(python(code), cwd=project, text=True)
    status, output, *_ = launched(python(code), project, writable)
    assert status == 0, output
    return output


@pytest.mark.parametrize("work", FILE_WORK)
def test_the_script_sees_what_it_would_without_the_overlay(work, project):
    code = f"try: {work}\nexcept OSError as error: print(type(error))\n{SHOW}"
    before, seen = snapshot(project), run(code, project)
    assert snapshot(project) == before
    assert seen == run(code, project, guarded=False)


@pytest.mark.parametrize("work", SHELL_WORK)
def test_everyday_file_commands_work_on_the_layer(work, project):
    code = f"subprocess.run({work!r}, shell=True, check=True)\n{SHOW}"
    before, seen = snapshot(project), run(code, project)
    assert snapshot(project) == before
    assert seen == run(code, project, guarded=False)


def test_a_copy_keeps_its_time_only_if_asked_to(project):
    for name in ("last.pt", "step-1/model.pt"):
        os.utime(project / "run" / name, (1000, 1000))
    work = "cp -p run/last.pt p; cp -a run/last.pt a; cp -a run/step-1 all; cp run/last.pt new; cp -r run/step-1 r"
    copies = ["p", "a", "all/model.pt", "new", "r/model.pt"]
    code = f"os.system({work!r}); print([path for path in {copies} if os.path.getmtime(path) == 1000])"
    assert run(code, project).strip() == str(copies[:3])


def test_commands_that_only_read_really_run(project):
    subprocess.run("gzip -k run/log.txt && tar cf all.tar run/last.pt", shell=True, cwd=project, check=True)
    lines = ["gzip -dc run/log.txt.gz", "cat run/log.txt.gz | gzip -d", "tar -tf all.tar", "awk 'NF > 1' run/last.pt"]
    code = f"for line in {lines}: print(os.popen(line).read())"
    assert run(code, project) == run(code, project, guarded=False)


@pytest.mark.parametrize(
    ("work", "path", "to_allow"),
    [
        ("sed -i s/precious/new/ run/log.txt", "run/sed", "run"),
        ("/bin/rm run/step-1/model.pt", "run/step-1/model.pt", "run/step-1"),
        ("tar czf run/last.pt run/step-1", "run/last.pt", "run"),
        ("dd if=/dev/zero of=run/last.pt count=1", "run/last.pt", "run"),
        ("find run/step-1 -type f -delete", "run/step-1/model.pt", "run/step-1"),
        ("echo new > run/log.txt", "run/log.txt", "run/log.txt"),
        ("echo new > run/$(date +%s%N).log", "run/1", "run"),
        ("/bin/mkdir -p cache/a", "cache", "cache/"),
        ("/bin/chmod 0 run/last.pt 2>&1", "run/last.pt", "run"),
        ("mkdir work; sh -c 'cd work'", "work", "work/"),
        (f"mkdir code; touch code/a.py; {sys.executable} code/a.py", "code/a.py", "code/"),
        (f"{sys.executable} -c {shlex.quote(IN_A_NEW_FOLDER)}", "out", "out/"),
        ("mkdir logs; echo new > logs/a.txt", "logs/a.txt", "logs/"),
    ],
)
def test_the_kernel_blocks_any_other_write_and_it_is_named(work, path, to_allow, project):
    before = snapshot(project)
    status, _, _, blocked = launched(["bash", "-c", work], project)
    assert status and snapshot(project) == before
    assert blocked[0].startswith(f"{project}/{path}") and blocked[1] == f"{project}/{to_allow}"
    if to_allow.endswith("/"):
        (project / to_allow).mkdir()
    assert launched(["bash", "-c", work], project, [blocked[1]])[0] == 0


def test_a_script_that_says_a_file_is_missing_and_goes_on_was_not_blocked(project):
    code = "os.makedirs('out'); print('out/last.pt does not exist, starting from scratch')"
    assert launched(python(code), project)[3] is None


def test_the_advice_names_the_weights_at_risk_and_a_safer_way(project):
    advice = launched(["bash", "-c", "tar cf all.tar run"], project)[3][2]
    assert f"could then overwrite {project}/run/" in advice and f"`writable` {project}/all.tar first" in advice
    assert "| tee" in launched(["bash", "-c", "echo > run/log.txt"], project)[3][2]


def test_well_known_native_writers_use_the_layer(project):
    before = snapshot(project)
    code = """
        import numpy, torch
        from safetensors.torch import load_file, save_file
        from torch.package import PackageExporter
        weights, model, x = {"w": torch.ones(2)}, torch.nn.Linear(2, 2), torch.ones(2)
        torch.save(weights, "run/last.pt")
        torch.save(obj=weights, f=Path("run/new.pt"))
        save_file(weights, "run/step-1/model.pt")
        numpy.ones(2).tofile("run/log.txt")
        for traced in (torch.jit.trace(model, x), torch.jit.trace(lambda x: x + 1, x)):
            traced.save("run/latest")
            assert torch.jit.load("run/last.pt")(x).equal(traced(x))
        with PackageExporter("run/log.txt") as package:
            package.save_text("a", "b", "c")
        print(torch.load("run/new.pt", mmap=True)["w"], load_file("run/step-1/model.pt")["w"])
    """
    assert run(code, project) == "tensor([1., 1.]) tensor([1., 1.])\n"
    assert snapshot(project) == before


@pytest.mark.parametrize(
    ("needs", "work"),
    [
        ("pyarrow", "import pandas as p; p.DataFrame({'a': [1]}).to_parquet('run/x'); print(p.read_parquet('run/x'))"),
        ("h5py", "import h5py; h5py.File('run/last.pt', 'w')['a'] = 1; print(list(h5py.File('run/last.pt')))"),
    ],
)
def test_tables_use_the_layer(needs, work, project):
    pytest.importorskip(needs)
    before, seen = snapshot(project), run(work, project)
    assert snapshot(project) == before
    assert seen == run(work, project, guarded=False)


def test_removing_or_renaming_a_folder_costs_the_same_however_much_it_holds(tmp_path, monkeypatch):
    def calls(folders):
        for number in range(folders):
            (tmp_path / f"{folders}" / "run" / str(number)).mkdir(parents=True)
            (tmp_path / f"{folders}" / "run" / str(number) / "a").write_text("precious")
        layer, made, at = Overlay(str(tmp_path / f"layer-{folders}"), []), [], tmp_path / f"{folders}"
        with monkeypatch.context() as patch:
            for name in ("lstat", "listdir", "mkdir", "readlink"):
                patch.setattr(real, name, lambda *args, name=name: made.append(name) or getattr(os, name)(*args))
            layer.rename(None, at / "run", at / "old")
            assert layer.for_reading(at / "old" / "1" / "a") == str(at / "run" / "1" / "a")
            layer.delete_tree(None, at / "old")
            assert layer.names(layer.find(at)) == []
        return len(made)

    assert calls(200) == calls(2)


def test_a_loaders_batch_waits_for_the_guard_once_and_only_in_its_worker(project, monkeypatch):
    calls, judge = [], guard.Guard._judge
    monkeypatch.setattr(guard.Guard, "_judge", lambda self, call: calls.append(call.name) or judge(self, call))
    run("import torch; list(torch.utils.data.DataLoader(range(300), num_workers=1))", project)
    assert len([name for name in calls if not name.startswith("unlink")]) < 100


def test_trackers_are_off(project):
    (project / "wandb.py").write_text("def init(**options):\n    print(options)\n")
    code = "import wandb; wandb.init(mode='online'); print(os.environ['WANDB_MODE'])"
    assert run(code, project) == "{'mode': 'disabled'}\ndisabled\n"


def test_a_writable_folder_is_really_written(project):
    run("Path('run/step-1/new').touch(); Path('run/new').touch()", project, writable=[project / "run" / "step-1"])
    assert [file.parent.name for file in project.rglob("new")] == ["step-1"]


CACHE_VARIABLES = "HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE TORCH_HOME XDG_CACHE_HOME TRITON_HOME TRITON_CACHE_DIR"
CACHE_VARIABLES += " TORCHINDUCTOR_CACHE_DIR TORCH_EXTENSIONS_DIR CUDA_CACHE_PATH"


@pytest.mark.parametrize("variable", CACHE_VARIABLES.split())
def test_nothing_changes_in_a_folder_that_a_cache_variable_names(variable, project, tmp_path, monkeypatch):
    for folder in ("", "hub", "datasets", "torch/hub", ".triton"):
        (tmp_path / "scratch" / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / "scratch" / folder / "last.pt").write_text("precious")
    monkeypatch.setenv(variable, str(tmp_path / "scratch"))
    before = snapshot(tmp_path)
    code = f"""
        for root in ({str(tmp_path / "scratch")!r}, os.environ[{variable!r}]):
            for file in list(Path(root).rglob("last.pt")):
                os.system(f"echo spoilt > {{file}}")
                file.write_text("spoilt")
                file.with_name("new.pt").touch()
                file.unlink()
    """
    run(code, project)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("variable", ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"])
def test_a_launch_finds_what_the_user_and_earlier_launches_have_compiled(variable, project, monkeypatch):
    monkeypatch.setenv(variable, str(project / "run"))
    code = f"os.system('cd ${variable}; cat step-1/model.pt; cat kernel.so 2>&-; echo compiled > kernel.so')"
    with sandbox_in(project) as sandbox:
        assert finished(sandbox, python(code))[:2] == (0, "precious step-1/model.pt")
        assert finished(sandbox, python(code))[:2] == (0, "precious step-1/model.ptcompiled\n")
    assert not (project / "run" / "kernel.so").exists()


def test_a_cached_model_loads_and_a_missing_one_names_the_hub(project, monkeypatch):
    pytest.importorskip("huggingface_hub")
    model = project / "hub" / "models--a--b"
    for name, text in {"refs/main": "0" * 40, f"snapshots/{'0' * 40}/config.json": "cached"}.items():
        (model / name).parent.mkdir(parents=True)
        (model / name).write_text(text)
    monkeypatch.setenv("HF_HUB_CACHE", str(model.parent))
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    code = "from huggingface_hub import hf_hub_download as get; print(open(get('a/{}', 'config.json')).read())"
    assert launched(python(code.format("b")), project)[:3] == (0, "cached\n", [])
    assert launched(python("print('see https://huggingface.co/docs'); 1 / 0"), project)[2] == []
    status, _, refused, _ = launched(python(code.format("c")), project)
    assert (status, refused) == (1, ["huggingface.co"])


@pytest.mark.parametrize("judged", [True, False])
def test_python_reaches_only_the_opened_hosts_with_or_without_the_kernel(judged, project):
    with socket.create_server(("127.0.0.1", 0)) as opened, socket.create_server(("127.0.0.1", 0)) as closed:
        ports = [server.getsockname()[1] for server in (opened, closed)]
        code = f"""
            import socket
            for address in [("127.0.0.1", {ports[0]}), ("127.0.0.1", {ports[1]}), ("hooks.invalid", 443)]:
                try: socket.create_connection(address); print("reached")
                except PermissionError: print("refused")
        """
        _, output, refused, blocked = launched(python(code), project, opened=[f"127.0.0.1:{ports[0]}"], judged=judged)
        assert select.select([opened, closed], [], [], 0)[0] == [opened]
    assert output.split() == ["reached", "refused", "refused"] and not blocked
    assert refused == [f"127.0.0.1:{ports[1]}", "hooks.invalid:443"]
