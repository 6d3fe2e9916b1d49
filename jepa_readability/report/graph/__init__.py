"""The report of a graph study."""
