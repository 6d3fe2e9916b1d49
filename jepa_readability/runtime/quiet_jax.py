"""Imports JAX, and gives back the numbers that this draws from NumPy's global generator.

A user may have seeded that for their own loop, which adding an audit must not change.
"""

import importlib

import numpy as np

_state = np.random.get_state()
importlib.import_module("jax")
np.random.set_state(_state)
