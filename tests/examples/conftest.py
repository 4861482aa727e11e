import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Imports an example or a benchmark by name, to be run in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for folder in (ROOT, ROOT / "examples"):
        monkeypatch.syspath_prepend(folder)
    return importlib.import_module
