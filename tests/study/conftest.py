import shutil
from pathlib import Path

import pytest

from jepa_readability.report import drawing

TESTS = Path(__file__).parents[1]


@pytest.fixture
def study(tmp_path):
    return shutil.copytree(TESTS / "format1", tmp_path / "study")


@pytest.fixture
def graph(tmp_path):
    return shutil.copytree(TESTS / "format1_graph", tmp_path / "graph")


@pytest.fixture
def no_figures(monkeypatch):
    """Rendering is most of a report's time."""
    monkeypatch.setattr(drawing, "embed", lambda *_: "")
