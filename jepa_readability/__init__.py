"""Measure what a self-supervised encoder keeps. `docs/reference/python.md` lists the API."""

import importlib
from typing import Any

# Imported on first use, so that a command's help and its refusals come at once.
_HOMES = {
    "Bits": "data.plants",
    "Dataset": "data.dataset",
    "InputError": "runtime.errors",
    "InputWarning": "runtime.errors",
    "Pattern": "data.plants",
    "Plant": "data.plants",
    "Result": "scoring.result",
    "Texture": "data.plants",
    "World": "simulator",
    "evaluate": "study.evaluate",
    "export_encoder": "encoders.saved",
    "load_encoder": "encoders.saved",
    "probe": "study.probe",
    "read": "data.files",
    "run": "study.run",
    "run_graph": "graph.papers.study",
    "run_tu": "graph.patches.study",
    "score": "scoring.score",
    "simulate": "showers.source",
    "write_comparison": "study.kinds",
    "write_report": "study.kinds",
}
_PACKAGES = ("audit", "formats", "models", "objectives", "probes", "simulator", "training")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, *_PACKAGES]
