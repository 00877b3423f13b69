"""A script under diagnosis sees its own changes to files, and the user's files stay as they are."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from scalelab.diagnose.wire import BOOT, SETTINGS
from tests.diagnose.test_diagnose import snapshot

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
]
SHOW = "for p in sorted(glob.glob('**', recursive=True)): print(p, os.path.isfile(p) and open(p).read())"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project" / "run" / "step-1").mkdir(parents=True)
    for name in ("last.pt", "log.txt", "step-1/model.pt"):
        (tmp_path / "project" / "run" / name).write_text(f"precious {name}")
    (tmp_path / "project" / "run" / "latest").symlink_to("last.pt")
    return tmp_path / "project"


def run(code, project, guarded=True, writable=()):
    settings = {"folder": str(project.parent / "overlay"), "writable": list(map(str, writable)), "ranks": 0}
    settings["one_machine"] = True
    path = os.pathsep.join([str(BOOT), *filter(None, sys.path)])
    environment = os.environ | ({SETTINGS: json.dumps(settings), "PYTHONPATH": path} if guarded else {})
    command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code)]
    ended = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.mark.parametrize("work", FILE_WORK)
def test_the_script_sees_what_it_would_without_the_overlay(work, project):
    code = f"try: {work}\nexcept OSError as error: print(type(error))\n{SHOW}"
    before, seen = snapshot(project), run(code, project)
    assert snapshot(project) == before
    assert seen == run(code, project, guarded=False)


def test_native_writers_and_shell_commands(project):
    before = snapshot(project)
    code = """
        import numpy, torch
        from safetensors.torch import load_file, save_file
        weights = {"w": torch.ones(2)}
        torch.save(weights, "run/last.pt")
        torch.save(obj=weights, f=Path("run/new.pt"))
        save_file(weights, "run/step-1/model.pt")
        numpy.ones(2).tofile("run/log.txt")
        torch.jit.script(torch.nn.Linear(2, 2)).save("run/latest")
        print(torch.load("run/new.pt", mmap=True)["w"], load_file("run/step-1/model.pt")["w"])
        os.system("cd run && rm -rf step-1")
        subprocess.run(["mv", "run/last.pt", "run/log.txt"], check=True)
        subprocess.run(["bash", "-c", "ls run/*.pt | xargs rm"], check=True)
        os.system("bash -c 'rm run/last.pt'")
        os.system("echo new >> run/log.txt")
        os.system("tar czf run/last.pt run/step-1")
        subprocess.run(["sh", "rotate.sh"], check=True)
        os.system("echo harmless 2>/dev/null 2>&1")
        print(subprocess.check_output(["echo", "perform", "rm"], text=True), end="")
    """
    assert run(code, project) == "tensor([1., 1.]) tensor([1., 1.])\nharmless\nperform rm\n"
    assert (project.parent / "overlay" / "skips-commands.note").exists()
    assert snapshot(project) == before


def test_trackers_are_off_and_uploads_refused(project):
    (project / "wandb.py").write_text("def init(**options):\n    print(options)\n")
    code = """
        import fsspec, wandb
        wandb.init(mode="online")
        with fsspec.open("run/last.pt", "w") as file:
            file.write("local files are in the overlay")
        try:
            fsspec.filesystem("memory").open("last.pt", "wb")
        except PermissionError as error:
            print(os.environ["WANDB_MODE"], error)
    """
    assert run(code, project).startswith("{'mode': 'disabled'}\ndisabled scalelab refused to write last.pt")
    assert (project / "run" / "last.pt").read_text() == "precious last.pt"


def test_a_writable_folder_is_really_written(project):
    run("Path('run/step-1/new').touch(); Path('run/new').touch()", project, writable=[project / "run" / "step-1"])
    assert [file.parent.name for file in project.rglob("new")] == ["step-1"]
    run("os.makedirs('home/cache/models')", project, writable=[project / "home" / "cache"])
    assert (project / "home" / "cache" / "models").is_dir()
