"""Users' arrays and tables, from any supported file."""

from jepa_readability.formats.reading import read_columns, read_matrix

__all__ = ["read_columns", "read_matrix"]
