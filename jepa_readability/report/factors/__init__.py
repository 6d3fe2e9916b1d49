"""The report of a study of known factors."""
