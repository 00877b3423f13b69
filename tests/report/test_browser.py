"""Pages and JupyterLab in a real browser."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

import scalelab
from scalelab.results.paths import STUDIES
from tests.helpers import RELEASED

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.slow
PATIENCE_MS = 600_000  # only a hang takes this long

BROKEN_WORDS = """() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    const range = document.createRange(), found = [];
    while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/\\w+/g)) {
        range.setStart(walker.currentNode, word.index);
        range.setEnd(walker.currentNode, word.index + word[0].length);
        if (range.getClientRects().length > 1) found.push(word[0]);
    }
    return found;
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium or google-chrome on the PATH")
    with playwright.sync_playwright() as driver:
        opened = driver.chromium.launch(executable_path=program)
        yield opened
        opened.close()


@pytest.fixture(scope="module")
def pages(rendered, tmp_path_factory):
    shutil.copytree(rendered, out := tmp_path_factory.mktemp("pages"), dirs_exist_ok=True)
    for kind in ("diagnosis", "explanation", "forecast"):
        scalelab.load_answer(RELEASED / f"{kind}.json").report(out)
    scalelab.compare_results(RELEASED / "raft-split.json", "reference").report(out)
    return out


@pytest.mark.parametrize("name", ["index", *STUDIES, "diagnosis", "explanation", "forecast", "difference"])
def test_a_page_works_offline_on_a_phone(browser, pages, name):
    with browser.new_context(offline=True, viewport={"width": 360, "height": 740}) as context:
        page, trouble, address = context.new_page(), [], (pages / f"{name}.html").as_uri()
        page.set_default_timeout(PATIENCE_MS)
        page.on("requestfailed", lambda request: trouble.append(request.url))
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))  # a request that the page's policy blocks
        page.goto(address)
        assert trouble == []
        pictures = page.evaluate("[...document.images].map(each => [each.naturalWidth, each.alt])")
        assert pictures and all(width and alt for width, alt in pictures)
        assert page.locator(".answer").first.bounding_box()["y"] < 740
        for link in page.evaluate("[...document.links].map(each => each.getAttribute('href'))"):
            assert (
                page.evaluate("id => !!document.getElementById(id)", link[1:])
                if link[0] == "#"
                else (pages / link).exists()
            )
        for unfolded in (False, True):
            page.evaluate("open => document.querySelectorAll('details').forEach(each => each.open = open)", unfolded)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
            assert page.evaluate(BROKEN_WORDS) == []
        assert name == "index" or page.locator('a[href="index.html"]').count() == 1


@pytest.fixture
def lab(tmp_path):
    """A server with settings of its own, over a copy of the notebooks. Gives its address, token and process."""
    pytest.importorskip("jupyterlab")
    subprocess.run([sys.executable, "-m", "scalelab", "notebooks", tmp_path], check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    own = {name: str(tmp_path / ".jupyter") for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--expose-app-in-browser"]
    options += ["--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--LabApp.extension_manager=readonly"]
    server = psutil.Popen(
        [sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=os.environ | own | {"JUPYTER_TOKEN": token}
    )
    try:
        while server.poll() is None and not any(each.laddr.port == port for each in server.net_connections()):
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}", token, server
    finally:
        started = server.children(recursive=True)
        server.terminate()
        for process in psutil.wait_procs([server, *started], timeout=30)[1]:
            process.kill()


def test_jupyterlab_runs_a_changed_notebook_again_after_an_interrupt(browser, lab):
    address, token, server = lab

    def workers():
        return [
            each
            for each in server.children(recursive=True)
            if each.is_running() and "scalelab.timing.serve" in each.cmdline()
        ]

    with browser.new_context(viewport={"width": 1300, "height": 30000}) as context:  # only cells in view are drawn
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)

        def menu(name, item):
            page.locator(".lm-MenuBar-item", has_text=name).click()
            page.locator(f'.lm-Menu-item[data-command="{item}"]').click()

        def run_all_with(line):
            page.locator(".jp-CodeCell .cm-content").first.click()
            page.keyboard.press("ControlOrMeta+End")
            page.keyboard.type(f"\n{line}")
            page.keyboard.press("Escape")
            menu("Run", "runmenu:run-all")

        page.goto(f"{address}/lab/tree/raft-split.ipynb?token={token}")
        page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'")
        run_all_with("profile, rounds = 'smoke', 100000")
        page.locator(".jp-OutputArea-output", has_text="raft-split: stages").wait_for()
        while not workers():
            time.sleep(0.1)
        menu("Kernel", "kernelmenu:interrupt")
        page.locator(".jp-OutputArea-output", has_text="“stages” was not kept").wait_for()
        assert workers() == []

        run_all_with("rounds = 2")
        page.locator(".jp-OutputArea-output", has_text="Multithreading inside the GPU must be broken.").wait_for()
        assert page.locator(".jp-OutputArea-output img").count() >= 6
        assert page.locator('[data-mime-type="application/vnd.jupyter.stderr"]').count() == 0
        assert workers() == []
