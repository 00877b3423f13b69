"""What the kernel lets a guarded command do, with no help from the layer. The servers are the test's own."""

import os
import select
import socket
import subprocess
import sys
import tempfile
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

from scalelab.sandbox import files, guard, hosts, landlock, network
from tests.diagnose.test_diagnose import snapshot

pytestmark = pytest.mark.skipif(bool(guard.missing()), reason="needs the kernel's guard")
CHANGES = [
    "open('a', 'w')",
    "open('a', 'r+')",
    "open('new', 'x')",
    "os.open('a', os.O_RDONLY | os.O_TRUNC)",
    "os.truncate('a', 0)",
    "os.unlink('a')",
    "os.unlink('a', dir_fd=os.open('.', os.O_RDONLY))",
    "os.rename('a', OWN + '/a')",
    "open(OWN + '/b', 'w'); os.rename(OWN + '/b', 'a')",
    "os.link('a', OWN + '/hard')",
    "os.symlink(os.path.abspath('a'), OWN + '/soft'); open(OWN + '/soft', 'w')",
    "os.symlink('a', 'soft')",
    "os.mkdir('new')",
    "os.rmdir('empty/')",
    "os.mkfifo('new')",
    "os.chmod('a', 0)",
    "os.fchmod(os.open('a', os.O_RDONLY), 0)",
    "os.chmod(f'/proc/self/fd/{os.open(\"a\", os.O_PATH)}', 0)",
    "open(f'/dev/fd/{os.open(\"a\", os.O_RDONLY)}', 'w')",
    "os.chown('a', os.getuid(), -1)",
    "os.utime('a', (1, 1))",
    "os.utime(os.open('a', os.O_RDONLY), (1, 1))",
    "os.setxattr('a', 'user.a', b'')",
]


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own").mkdir()
    return tmp_path / "own"


@pytest.fixture
def shared():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def outcomes(statements, own, cwd=None, opened=(), peers=None):
    """Of each statement: "done", or the name of its error."""
    code = f"""
        import os, socket
        OWN = {str(own)!r}
        for statement in {statements!r}:
            try: exec(statement); print("done")
            except OSError as error: print(type(error).__name__)
    """
    words, started = [sys.executable, "-Bc", textwrap.dedent(code)], []
    permissions = guard.Permissions([], list(map(hosts.parse, opened)), True, files.shared_memory())
    with closing(guard.Guard(own, permissions, peers or {}, lambda pid: pid == started[0].pid)) as guarded:
        guarded.start(lambda: started.append(subprocess.Popen(words, cwd=cwd, stdout=subprocess.PIPE, text=True)))
        return started[0].communicate()[0].split()


@pytest.mark.parametrize("with_landlock", [True, False])
@pytest.mark.parametrize("place", ["disk", "shared memory"])
def test_no_file_that_existed_changes(place, with_landlock, own, shared, tmp_path, monkeypatch):
    if not with_landlock:
        monkeypatch.setattr(landlock, "version", lambda: 0)
    folder = (tmp_path if place == "disk" else shared) / "theirs"
    (folder / "empty").mkdir(parents=True)
    (folder / "a").write_text("precious")
    before = snapshot(folder)
    assert dict(zip(CHANGES, outcomes(CHANGES, own, folder), strict=True)) == dict.fromkeys(CHANGES, "PermissionError")
    assert snapshot(folder) == before


def test_what_would_fail_anyway_fails_as_usual(own, tmp_path):
    statements = ["os.mkdir('own')", "os.mkdir('.')", "os.unlink('missing')", "open('missing/a', 'w')"]
    assert outcomes(statements, own, tmp_path) == ["FileExistsError"] * 2 + ["FileNotFoundError"] * 2


def test_new_shared_memory_works_and_is_removed(own, shared):
    statements = [
        f"open('{shared}-new', 'w').write('a')",
        f"open('{shared}-new', 'r+')",
        f"os.makedirs('{shared}-d/e')",
    ]
    statements += [
        "import multiprocessing; multiprocessing.Lock()",
        "open('/dev/null', 'w')",
        "open('/dev/stdout', 'a')",
    ]
    assert set(outcomes(statements, own)) == {"done"}
    assert list(shared.parent.glob(f"{shared.name}*")) == [shared]


@pytest.mark.parametrize("is_opened", [False, True])
def test_a_server_gets_nothing_unless_it_is_opened(is_opened, own):
    with (
        tempfile.TemporaryDirectory() as short,
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(f"{short}/db", family=socket.AF_UNIX) as unix,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        statements = [
            f"socket.socket().connect({tcp.getsockname()})",
            f"socket.socket(socket.AF_UNIX).connect('{short}/db')",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'a', {udp.getsockname()})",
        ]
        found = outcomes(statements, own, opened=["localhost", f"{short}/db"] * is_opened)
        assert found == (["done"] * 3 if is_opened else ["PermissionError", "PermissionError", "done"])
        assert select.select([tcp, unix, udp], [], [], 0)[0] == [tcp, unix, udp] * is_opened
        refused = [f"127.0.0.1:{tcp.getsockname()[1]}", os.path.realpath(f"{short}/db")]
    assert hosts.recorded(own / hosts.REFUSED) == refused * (not is_opened)


def test_its_own_servers_are_reached_also_before_they_listen(own):
    statements = ["s = socket.socket(); s.bind(('127.0.0.1', 0))", "socket.create_connection(s.getsockname())"]
    statements += ["s.listen()", statements[1]]
    statements += ["u = socket.create_server('u', family=socket.AF_UNIX); socket.socket(socket.AF_UNIX).connect('u')"]
    assert outcomes(statements, own, own) == ["done", "ConnectionRefusedError", "done", "done", "done"]
    assert not hosts.recorded(own / hosts.REFUSED)


def test_looking_up_addresses_is_no_connection(own):
    with socket.create_server(("127.0.0.1", 0)) as server:
        statements = [f"socket.getaddrinfo(None, {server.getsockname()[1]})"]
        statements += ["socket.socket(type=socket.SOCK_DGRAM).connect(('127.0.0.1', 80))"]
        assert outcomes(statements, own) == ["done", "done"] and not hosts.recorded(own / hosts.REFUSED)


def test_a_peers_ranks_are_reached_and_its_older_servers_are_not(own):
    with socket.create_server(("127.0.0.1", 0)) as database:
        peers = network.as_peer()
        with socket.create_server(("127.0.1.1", 0)) as rank:  # where Debian puts the machine's name
            statements = [f"socket.create_connection({each.getsockname()})" for each in (database, rank)]
            assert outcomes(statements, own, peers=peers) == ["PermissionError", "done"]


def test_it_signals_only_its_own_processes(own, monkeypatch):
    monkeypatch.setattr(landlock, "version", lambda: 0)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        statements = [f"os.kill({job.pid}, 9)", "import signal; os.kill(os.getpid(), signal.SIGCONT)"]
        assert outcomes(statements, own) == ["PermissionError", "done"]
    assert job.returncode == 0


@pytest.mark.parametrize(
    ("given", "host", "covers"),
    [
        ("Data.Example.com", "data.example.com:443", True),
        ("https://data.example.com/shards?a", "data.example.com:443", True),
        ("*.example.com", "a.b.example.com:80", True),
        ("example.com", "a.example.com:80", False),
        ("example.com:9000", "example.com:5432", False),
        ("::1", "[::1]:80", True),
        ("*", "/run/db.sock", True),
    ],
)
def test_an_opened_host(given, host, covers):
    assert hosts.parse(given).covers(hosts.parse(host)) == covers


def test_an_empty_path_fails_as_it_does_unguarded(tmp_path):
    """CUDA does not start otherwise."""
    code = "import os\ntry: os.unlink('')\nexcept OSError as error: print(type(error).__name__)"
    printed = []
    with closing(guard.Guard(tmp_path, guard.Permissions([], []), {}, bool)) as guarded:
        guarded.start(lambda: printed.append(subprocess.check_output([sys.executable, "-c", code], text=True)))
    assert printed == ["FileNotFoundError\n"]
