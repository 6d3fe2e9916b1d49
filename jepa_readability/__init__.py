"""Measure what a self-supervised encoder keeps. `docs/python.md` lists the public interface."""

import importlib
from typing import Any

# Imported on first use, so that `--help` and a mistyped command answer at once.
_HOMES = {
    "InputError": "runtime.errors",
    "InputWarning": "runtime.errors",
    "export_encoder": "study.encoders",
    "load_encoder": "study.encoders",
    "probe": "study.probe",
    "run": "study.run",
    "run_graph": "study.papers",
    "run_tu": "study.patches",
    "simulate": "data.showers",
    "write_comparison": "study.compare",
    "write_report": "report.page",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
