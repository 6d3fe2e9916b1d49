"""Does each embedding still tell which instance it came from? See `docs/audit.md`."""
