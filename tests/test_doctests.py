"""Every public name has an example, and it gives what it says."""

import doctest
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jepa_readability as jr

PUBLIC = runpy.run_path(str(Path(__file__).parents[1] / "scripts/write_reference"))[
    "public_names"
]()
TRAINING = ("run", "run_graph", "run_tu", "export_encoder", "load_encoder", "write_comparison")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.slow if x in TRAINING else ()) for x in PUBLIC]
)
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jr": jr, "np": np, "jax": jax, "jnp": jnp, "optax": optax, "__name__": "example"}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    assert any(step.want for step in example.examples), f"{name} has no example with an output."
    report = []
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    assert not result.failed, "".join(report)
