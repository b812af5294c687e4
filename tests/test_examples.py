"""The notebooks, and the ```python blocks of the README and the docs, run as they are written."""

import os
import re
import sys
import types
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

CHECKOUT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))] if page.exists()]


def texts(pages):
    return {page: page.read_text(encoding="utf-8") for page in pages}


@pytest.mark.parametrize(
    "page", [page for page, text in texts(PAGES).items() if BLOCK.search(text)], ids=lambda p: p.name
)
def test_a_pages_examples_run_in_one_namespace(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LCM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback give the line in the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(page), "exec"), vars(module))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_each_link_between_pages_leads_somewhere():
    links = [
        (page, page.parent / path if path else page, anchor)
        for page, text in texts([*PAGES, *CHECKOUT.glob("data/**/*.md")]).items()
        for path, anchor in re.findall(r"\]\(([^:)#]*)#?([^:)]*)\)", text)
    ]
    assert links
    assert [
        (page.name, target.name, anchor)
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all the notebooks, so that torch is imported once."""
    home = str(tmp_path_factory.mktemp("jupyter"))
    manager = AsyncKernelManager(kernel_name="python3")
    run_sync(manager.start_kernel)(env=os.environ | {"IPYTHONDIR": home}, cwd=home)
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs(path, kernel, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f'%reset -f\n%cd -q "{tmp_path}"'))
    client = NotebookClient(notebook, km=kernel, timeout=600)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("text/html" in output.get("data", ()) for output in outputs)
    # A command that fails under %run raises nothing, and only prints its line.
    assert not [
        output.text for output in outputs if re.search(r"^lcm: ", output.get("text", ""), re.MULTILINE)
    ]
