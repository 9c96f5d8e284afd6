"""The notebooks. Running them is slow, so it takes `pytest -m notebooks`."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def count_pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum(any(kind.startswith("image/") for kind in o.get("data", {})) for o in outputs)


@pytest.mark.notebooks
@each_notebook
def test_a_notebook_runs_and_draws_its_pictures(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # the kernel must draw inline
    notebook = nbformat.read(path, as_version=4)
    stored = count_pictures(notebook)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert count_pictures(notebook) == stored


@each_notebook
def test_a_notebook_is_stored_small_with_pictures_and_without_paths(path):
    assert path.stat().st_size < 600_000
    assert count_pictures(nbformat.read(path, as_version=4)) > 0
    assert not re.search(r"site-packages|[\s\"]/(home|Users|tmp)/", path.read_text("utf-8"))
