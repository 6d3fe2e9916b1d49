"""Have embeddings collapsed, and in which way? See `docs/audit.md`."""

from jepa_readability.audit.collapse import collapse_figures
from jepa_readability.audit.full_audit import audit
from jepa_readability.audit.loading import load
from jepa_readability.audit.selftest import SelfTestError
from jepa_readability.audit.tables import describe

__all__ = ["SelfTestError", "audit", "collapse_figures", "describe", "load"]
