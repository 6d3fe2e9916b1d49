"""Users' arrays and tables, from any supported file."""
