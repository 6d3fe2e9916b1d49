"""The audit inside a user's own training loop. `jepa_readability.audit` exports its `Monitor`."""
