"""The report of a graph classification study."""
