"""`graph.json`, which gathers what a study's folder holds, and the tables that it gives."""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jepa_readability.graph.setting import REDO, measured_runs, paired_lead
from jepa_readability.runtime.files import read_json
from jepa_readability.training.workdir import Workdir

REFERENCES_FILE = "references.json"

_PROTOCOLS = {"both": "published", "context": "context leak", "target": "target leak"}
FORMAT = 1  # Of `graph.json`.
SPLIT_NAMES = {"train": "training", "select": "selection", "held_out": "held-out"}

Results = dict[str, Any]


def collect(folder: Workdir, known: Collection[str]) -> dict[str, Any]:
    """Every measured setting, and the references. `docs/reference/folders.md` lists the keys."""
    references = read_json(folder.path / REFERENCES_FILE, REDO, dict)
    controls, configs = references["controls"], folder.configs()
    order = [*(name for name in known if name in configs), *sorted(configs.keys() - set(known))]
    systems = {name: _system(folder, name, configs[name], controls) for name in order}
    systems = {name: system for name, system in systems.items() if system["runs"]}
    bits = {name: system["bits"] for name, system in systems.items()}
    bits |= {name: scores["train"]["bits"] for name, scores in controls.items()}
    results = {
        "format": FORMAT,
        "papers": references["corpus"]["papers"],
        "bits_max": controls["cheat"]["train"]["bits_max"],
        "bits": bits,
        "systems": systems,
        "failures": folder.failures(),
        "warnings": folder.truncated_logs(),
        **references,
    }
    return _without(results, "by_paper")


def _system(folder: Workdir, name: str, config: dict, controls: dict) -> dict[str, Any]:
    runs = {str(seed): measured for seed, measured in measured_runs(folder, name).items()}
    for seed, run in runs.items():
        rows = folder.run(name, int(seed)).metrics()
        run["curve"] = [row for row in rows if row.get("bits") is not None]
    if not runs:
        return {"runs": {}}
    protocol = _PROTOCOLS.get(config.get("model.leaks", ""), "sealed")
    split = "train" if protocol == "published" else "held_out"

    def by_paper(stage: str) -> np.ndarray:
        return np.mean([run[stage]["scores"][split]["by_paper"] for run in runs.values()], axis=0)

    others = {"step_0": by_paper("untrained")}
    others |= {control: scores[split]["by_paper"] for control, scores in controls.items()}
    trained = by_paper("trained")
    leads = {other: paired_lead(trained, bits) for other, bits in others.items()}
    return {
        "protocol": protocol,
        "split": split,
        "bits": float(trained.mean()),
        "lead_over": leads,
        "config": config,
        "runs": runs,
    }


def _without(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _without(inner, key) for name, inner in value.items() if name != key}
    return value


def _pick(values: Iterable, *path: str) -> list:
    """What each of these nested dictionaries holds at `path`."""
    return [functools.reduce(operator.getitem, path, value) for value in values]


def over_seeds(system: dict, stage: str, *path: str) -> list:
    """One value for each seed, from its `untrained` or `trained` measurement."""
    return _pick(system["runs"].values(), stage, *path)


def bits_of(system: dict, split: str) -> list[list[float]]:
    """Each seed's bits at step 0, and then once trained."""
    return [over_seeds(system, s, "scores", split, "bits") for s in ("untrained", "trained")]


def _mean(values: Sequence[float | None], form: str = "z.2f") -> str:
    return "" if None in values else format(np.mean(np.array(values)), form)


def bound(value: float, sign: str = "") -> str:
    """An end of an interval, with the digits to show on which side of 0 it lies."""
    if value == 0:
        return "0.00"
    return format(value, f"{sign}.1g" if abs(value) < 0.005 else f"{sign}.2f")


def _spread(values: Sequence[float]) -> str:
    span = f" [{min(values):z.2f}, {max(values):z.2f}]" if len(values) > 1 else ""
    return _mean(values) + span


def models(results: Results) -> pd.DataFrame:
    """Every trained score beside its step-0 score, on training and held-out papers apart."""
    rows = []
    for name, system in results["systems"].items():
        row = {"system": name, "protocol": system["protocol"]}
        for split in ("train", "held_out"):
            before, after = bits_of(system, split)
            row[f"{SPLIT_NAMES[split]}, step 0"] = _mean(before)
            row[SPLIT_NAMES[split]] = _spread(after)
        verdicts = over_seeds(system, "trained", "scores", system["split"], "verdict")
        gate = _mean(over_seeds(system, "trained", "gate"))
        rows.append(row | {"gate": gate, "verdict": "/".join(dict.fromkeys(verdicts))})
    return pd.DataFrame(rows)


def controls(results: Results) -> pd.DataFrame:
    def cell(score: dict) -> str:
        low, high = bound(score["bits_low"]), bound(score["bits_high"])
        return f"{score['bits']:z.2f} ({low} to {high})"

    return pd.DataFrame(
        {"system": name, **{SPLIT_NAMES[s]: cell(scores[s]) for s in ("train", "held_out")}}
        for name, scores in results["controls"].items()
    )


def _by_system(results: Results, split: str, cells: Callable[[list[dict]], dict]) -> pd.DataFrame:
    """A row for each model, and then for each control that has something to put in it."""
    scores = {n: over_seeds(s, "trained", "scores", split) for n, s in results["systems"].items()}
    scores |= {name: [seeds[split]] for name, seeds in results["controls"].items()}
    rows = {name: cells(seeds) for name, seeds in scores.items()}
    return pd.DataFrame({"system": name, **row} for name, row in rows.items() if row)


def hard_pools(results: Results, split: str) -> pd.DataFrame:
    def cells(seeds: list[dict]) -> dict:
        return {
            f"K = {k} (of {first['bits_max']:.2f})": _mean(_pick(seeds, "hard_pools", k, "bits"))
            for k, first in seeds[0]["hard_pools"].items()
        }

    return _by_system(results, split, cells)


def frames(results: Results, split: str) -> pd.DataFrame:
    def cells(seeds: list[dict]) -> dict:
        bits = {f: _mean(_pick(seeds, "frames", f, "bits")) for f in seeds[0]["frames"]}
        return bits and {"as trained": _mean(_pick(seeds, "bits")), **bits}

    return _by_system(results, split, cells)


def aspects(results: Results, split: str) -> pd.DataFrame:
    forms = {"bits": "z.2f", "median_rank": ",.0f", "margin": "z.1f"}

    def cell(seeds: list[dict]) -> str:
        return " / ".join(_mean(_pick(seeds, key), form) for key, form in forms.items())

    def cells(seeds: list[dict]) -> dict:
        return {aspect: cell(_pick(seeds, "aspects", aspect)) for aspect in seeds[0]["aspects"]}

    return _by_system(results, split, cells)


def variance(results: Results) -> pd.DataFrame:
    def row(name: str, rows: str, seeds: list[dict]) -> dict:
        forms = {"aspect_share": ".2%", "paper_share": ".2%", "rank": ".1f", "pooled_rank": ".1f"}
        cells = {k.replace("_", " "): _mean(_pick(seeds, k), form) for k, form in forms.items()}
        return {"system": name, "rows": rows, **cells}

    rows = [row("input features", "aspect means", [results["inputs"]])]
    for name, system in results["systems"].items():
        rows.append(row(name, "targets, step 0", over_seeds(system, "untrained", "targets")))
        rows += [row(name, s, over_seeds(system, "trained", s)) for s in ("targets", "queries")]
    return pd.DataFrame(rows)


def reducibility(results: Results) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "relation": name,
            **{key: f"{relation[key]:,}" for key in ("edges", "parents", "children")},
            "totals agree": "yes" if relation["totals_agree"] else "no",
            "papers where it follows": f"{relation['papers_share']:.1%}",
            "verdict": "reducible" if relation["reducible"] else "carries information",
        }
        for name, relation in results["target"]["reducibility"].items()
    )


def gates(results: Results) -> pd.DataFrame:
    forms = {
        "edges": ("edges", "at least", ","),
        "duplicates": ("repeated texts", "at most", ".1%"),
        "genericness": ("genericness above the supporting evidence's", "at most", ".3f"),
    }
    rows = []
    for name, gate in results["target"]["gates"]["gates"].items():
        title, bound, form = forms[name]
        value = "" if gate["value"] is None else format(gate["value"], form)
        limit = f"{bound} {gate['limit']:{form}}"
        rows.append({"gate": title, "value": value, "limit": limit, "status": gate["status"]})
    return pd.DataFrame(rows)


def probes(results: Results) -> pd.DataFrame:
    titles = {
        "paper": ("paper: as many challenges as supports", "accuracy"),
        "claim_by_paper": ("claim is challenged, split by paper", "auc"),
        "claim_by_claim": ("claim is challenged, split by claim", "auc"),
        "aspect": ("which aspect", "accuracy"),
    }
    rows = []
    for name, system in results["systems"].items():
        for probe in over_seeds(system, "trained", "probes")[0]:
            (title, key), seeds = titles[probe], over_seeds(system, "trained", "probes", probe)
            row = {"system": name, "probe": title, "measure": key.replace("auc", "AUC")}
            if None in seeds:
                rows.append(row | {"note": "unavailable: the labels don't vary enough"})
                continue
            row["score"] = _mean(_pick(seeds, key), ".3f")
            row["shuffled"] = _mean(_pick(seeds, f"shuffled_{key}"), ".3f")
            row["majority"] = _mean(_pick(seeds, "majority"), ".3f") if key == "accuracy" else ""
            void = any(seed.get("void") for seed in seeds)
            rows.append(row | {"note": "void: under 0.70" if void else ""})
    return pd.DataFrame(rows).fillna("")


def _long_rows(results: Results) -> Iterator[dict]:
    def rows(scores: dict, **names: Any) -> Iterator[dict]:
        for split, score in scores.items():
            plain = {key: value for key, value in score.items() if not isinstance(value, dict)}
            yield names | {"split": split} | plain

    for name, system in results["systems"].items():
        for seed, run in system["runs"].items():
            for stage, step in (("untrained", 0), ("trained", system["config"]["train.steps"])):
                measured = run[stage]
                kept = ("aspect_share", "paper_share", "rank")
                spread = {f"{s}_{k}": measured[s][k] for s in ("queries", "targets") for k in kept}
                names = {"system": name, "protocol": system["protocol"], "seed": seed, "step": step}
                for row in rows(measured["scores"], **names):
                    yield row | spread | {"gate": measured["gate"]}
    for name, scores in results["controls"].items():
        yield from rows(scores, system=name, protocol="training-free")


def long_table(results: Results) -> pd.DataFrame:
    """One row per system, seed, step and split."""
    return pd.DataFrame(_long_rows(results)).convert_dtypes()


def as_text(results: Results) -> str:
    """The main scores, for a terminal."""
    kind = "synthetic papers" if results["corpus"]["synthetic"] else "papers"
    heading = (
        f"Bits of a paper's identity recovered, of {results['bits_max']:.2f} for "
        f"{results['papers']:,} {kind}: mean [range] over seeds, or (95% interval)."
    )
    tables = [table for table in (models(results), controls(results)) if not table.empty]
    return "\n\n".join([heading, *(table.to_string(index=False) for table in tables)])
