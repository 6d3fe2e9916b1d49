"""Have embeddings collapsed, and in which way? See `docs/guides/audit.md`."""

import importlib
from typing import Any

import jepa_readability.runtime.quiet_jax  # noqa: F401
from jepa_readability.audit.full_audit import audit
from jepa_readability.audit.loading import load
from jepa_readability.audit.sequences import audit_sequences
from jepa_readability.audit.summaries import SelfTestError
from jepa_readability.audit.tables import describe
from jepa_readability.audit.verdict import collapse_figures

__all__ = [
    "Monitor",
    "SelfTestError",
    "audit",
    "audit_sequences",
    "collapse_figures",
    "describe",
    "load",
]


def __getattr__(name: str) -> Any:
    # It writes pages, so it lives above this package.
    if name == "Monitor":
        return importlib.import_module("jepa_readability.monitor.monitor").Monitor
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
