"""Anything that turns images into tokens, frozen."""
