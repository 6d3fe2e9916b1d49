"""Have embeddings collapsed, and in which way? See `docs/guides/audit.md`."""

from jepa_readability.audit.full_audit import audit
from jepa_readability.audit.loading import load
from jepa_readability.audit.sequences import audit_sequences
from jepa_readability.audit.summaries import SelfTestError
from jepa_readability.audit.tables import describe
from jepa_readability.audit.verdict import collapse_figures

__all__ = ["SelfTestError", "audit", "audit_sequences", "collapse_figures", "describe", "load"]
