"""The results table, its figures and the page."""
