import json
import shlex
import sys

import pytest
from typer.testing import CliRunner

from optim_factory.cli.app import app

MODELS = """
import torch
from torch import nn

print("Importing.")

def small():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 24), nn.Linear(24, 8), nn.Linear(8, 50))
    model[3].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return model

def huge():
    return nn.Sequential(*(nn.Linear(2**20, 2**20) for _ in range(64)))

def reads_a_value():
    return nn.Linear(int(torch.tensor(4).item()), 4)

def needs_a_width(width): ...
def nothing(): ...
built, number = small(), 3
"""


class Command:
    """Runs `optim-factory`. An exception that would print a traceback fails the test."""

    def __call__(self, line):
        return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)

    def text(self, line):
        result = self(line)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    def json(self, line):
        return json.loads(self.text(line))

    def error(self, line):
        result = self(line)
        assert (result.exit_code, result.stdout) == (1, "")
        return result.stderr


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """The command, in a folder that holds `my_models.py`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_models.py").write_text(MODELS)
    yield Command()
    sys.modules.pop("my_models", None)
