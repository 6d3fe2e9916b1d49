"""Checks of `score` itself: its reader, its guards against leaks, and its intervals."""
