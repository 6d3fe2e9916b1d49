"""Measure what a self-supervised encoder keeps. `docs/reference/python.md` lists the API."""

import importlib
from typing import Any

# Imported on first use, so that `--help` and a mistyped command answer at once.
_HOMES = {
    "InputError": "runtime.errors",
    "InputWarning": "runtime.errors",
    "Plant": "data.plants",
    "export_encoder": "encoders.saved",
    "load_encoder": "encoders.saved",
    "probe": "study.probe",
    "run": "study.run",
    "run_graph": "graph.papers.study",
    "run_tu": "graph.patches.study",
    "simulate": "showers.source",
    "write_comparison": "study.kinds",
    "write_report": "study.kinds",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
