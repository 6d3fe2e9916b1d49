"""Keeps the modules of release 0.1.0 importable where they were."""

import importlib
import importlib.abc
import importlib.util
import sys
from typing import Any

_PAPERS = "bm25 ceilings corpus graphs objective synthetic target_audits text".split()  # noqa: SIM905
MOVED = {
    **{name: f"runtime.{name}" for name in ("devices", "errors", "files")},
    **{f"graph.{name}": f"graph.papers.{name}" for name in _PAPERS},
    "probes.events": "data.showers",
    "probes.tokens": "encoders.tokens",
    "report.graph_tables": "report.graph.tables",
    "study.catalogue": "study.presets",
    "study.graph_running": "study.papers",
    "study.graph_settings": "study.paper_presets",
    "study.launching": "study.launch",
    "study.probing": "study.probe",
    "study.running": "study.run",
    "training.plan": "runtime.plan",
}


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        package, _dot, old = name.partition(".")
        moved = package == __package__ and old in MOVED
        return importlib.util.spec_from_loader(name, self) if moved else None

    def exec_module(self, module: Any) -> None:
        new = MOVED[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"{__package__}.{new}")
