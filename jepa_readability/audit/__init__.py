"""Does each embedding still tell which instance it came from? See `docs/audit.md`."""

from jepa_readability.audit.full_audit import audit
from jepa_readability.audit.loading import load
from jepa_readability.audit.selftest import SelfTestError
from jepa_readability.audit.tables import describe

__all__ = ["SelfTestError", "audit", "describe", "load"]
