"""The graph study on a synthetic corpus of the published size: peak memory, and time per step.

    python experiments/graph_scale.py memory runs/scale
    python experiments/graph_scale.py step
    python experiments/graph_scale.py links runs/links --papers=10000

The corpus has 384-wide features and the published numbers of claims and evidence per paper, and the
model has its full width and batch.
"""

import argparse
import dataclasses
import functools
import json
import resource
import time

import jax
import numpy as np

from jepa_readability import run_graph
from jepa_readability.graph.papers.evaluate import EmbeddedCorpus
from jepa_readability.graph.papers.presets import DEFAULTS, resolve
from jepa_readability.graph.papers.study import PaperSetting
from jepa_readability.graph.papers.synthetic import Synthetic
from jepa_readability.runtime import devices
from jepa_readability.runtime.plan import default_plan
from jepa_readability.training.stack import Stack
from jepa_readability.training.trainer import Layout

PAPERS, WIDTH = 57_903, 384


def memory(workdir: str) -> dict:
    overrides = {key: DEFAULTS[key] for key in ("model.width", "train.batch")}
    overrides |= {"synthetic.papers": PAPERS, "synthetic.width": WIDTH, "train.steps": 100}
    results = run_graph(workdir, settings=["sealed"], seeds=[1, 2], overrides=overrides)
    return {
        "nodes": results["corpus"]["nodes"],
        "bits_max": round(results["bits_max"], 3),
        **_cost(),
    }


def links(workdir: str, papers: int) -> dict:
    """A whole study with both kinds of link, on the built-in corpus at this size."""
    overrides = {"links": "field,cites", "synthetic.papers": papers, "train.steps": 100}
    run_graph(workdir, settings=["sealed"], overrides=overrides)
    return {"papers": papers, **_cost()}


def _cost() -> dict:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return {"cpu_seconds": round(time.process_time()), "peak_gb": round(peak, 2)}


def step() -> dict:
    """The median CPU milliseconds of a step. The sizes take turns, so drift hits both."""
    keys, plan, runs = resolve(["repaired"], {}, False)[0]["repaired"], default_plan(), {}
    for papers in (1000, PAPERS):
        data = EmbeddedCorpus(*Synthetic(papers=papers, width=WIDTH).generate(), "synthetic")
        trainer = dataclasses.replace(PaperSetting.create("repaired", keys), data=data).trainer
        runs[papers] = Stack(trainer, Layout(1, 1)).load([jax.device_get(trainer.init(1))]), []
    for _ in range(11):
        for stack, times in runs.values():
            start, count = time.process_time(), plan.steps_per_dispatch
            stack.advance([count])
            times.append(1000 * (time.process_time() - start) / count)
    return {f"cpu_ms_at_{n}_papers": round(np.median(run[1][1:])) for n, run in runs.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("memory", "step", "links"))
    parser.add_argument("--papers", type=int, default=1000)
    parser.add_argument("workdir", nargs="?", default="runs/scale")
    arguments = parser.parse_args()
    devices.set_up()
    works = {"memory": memory, "links": functools.partial(links, papers=arguments.papers)}
    print(
        json.dumps(works[arguments.what](arguments.workdir) if arguments.what in works else step())
    )
