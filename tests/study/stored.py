"""The commands that wrote `tests/format1`, as far as step 20, and `tests/format1_graph`."""

from tests import tiny

HOME = f"settings/{tiny.SETTING}"
STUDY = ["run", f"--settings={tiny.SETTING}", "--seeds=1,2"]
STUDY += tiny.flags(**{"measure.steps": 20, "measure.probes": "linear,movement"})
GRAPH = ["graph", "--settings=baseline", "--steps=6", "--config.train.batch=8"]
GRAPH += ["--config.model.depth=0", "--config.model.width=4"]
GRAPH += ["--config.synthetic.papers=30", "--config.synthetic.width=8"]


def contents(folder):
    """Every file but the locks."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not path.name.endswith("lock")}
