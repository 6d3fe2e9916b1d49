"""The rows of `probe`: as text, as JSON, and as a plot by layer."""

import json
import textwrap
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.ticker import MaxNLocator

from jepa_readability.data.plants import PLANTED
from jepa_readability.report import planted
from jepa_readability.report.drawing import colours, legend_below, panels, save, style
from jepa_readability.report.scores import FOR_UNEVEN, METRICS, metric_order, shown
from jepa_readability.runtime.errors import require, warn
from jepa_readability.runtime.files import naming, require_room

FIGURES = (
    "collapse",
    "standardised_rank",
    "directions",
    "possible_directions",
    "rankme",
    "alpha_req",
    "dc_ratio",
)
_FORMATS = (".png", ".pdf", ".svg")
_LEVELS = {"raw": ("pixels", "-."), "constant": ("constant guess", ":")}
_MOST_PANELS = 23


def _scores(rows: pd.DataFrame) -> pd.DataFrame:
    """At the least noise, and averaged over a probe's seeds."""
    cleanest = rows[(rows.noise == rows[rows.setting != "constant"].noise.min())]
    kept = pd.concat([cleanest[cleanest.setting != "constant"], rows[rows.setting == "constant"]])
    kept = kept.astype(dict.fromkeys(("score", "low", "high"), float))
    groups = kept.groupby(["setting", "layer", "target", "metric"], sort=False, dropna=False)
    return groups[["score", "low", "high"]].mean().reset_index()


def _leading(rows: pd.DataFrame) -> pd.DataFrame:
    """The metrics to show, with each factor's leading one first."""
    return shown(rows).sort_values("metric", key=lambda x: x.map(metric_order), kind="stable")


def _figures(rows: pd.DataFrame) -> pd.DataFrame:
    layers = rows.dropna(subset="collapse").drop_duplicates(["setting", "layer"])
    table = layers.filter(["setting", "layer", "layer_name", *FIGURES])
    return table.astype(dict.fromkeys(("directions", "possible_directions"), int))


def planted_curves(rows: pd.DataFrame) -> pd.DataFrame:
    """Of each layer of the encoder, and of the last layer of its untrained twin."""
    rows = rows[(rows.target == PLANTED) & (rows.setting != "constant")]
    rows = rows[rows.noise <= rows.noise[rows.setting != "ceiling"].min()]
    own = (rows.setting == rows.setting.iloc[0]) & (rows.setting != "raw")
    names = rows.setting.where(~own, "layer " + rows.layer.astype(str))
    return planted.curves(
        rows.assign(encoder=names).drop_duplicates(["encoder", "amplitude"], keep="last")
    )


def _planted_finding(curves: pd.DataFrame) -> str:
    return planted.finding(curves, [x for x in curves.encoder.unique() if x.startswith("layer ")])


def as_text(rows: pd.DataFrame) -> str:
    if "setting" not in rows:
        return _alone_as_text(rows)
    if "amplitude" in rows:
        curves = planted_curves(rows)
        title = f"R² of the planted factor by amplitude, by the {rows.probe[0]} probe:"
        table = planted.table(curves).to_string(index=False)
        return f"{title}\n{table}\n\n{textwrap.fill(_planted_finding(curves), 100)}".rstrip()
    scores = _scores(_leading(rows))
    if scores[scores.setting == scores.setting[0]].layer.nunique() > 1:
        title = "by layer; --json and the plot have their intervals"
        labels = scores.target + " (" + scores.metric + ")"
        groups = scores.assign(label=labels).groupby(["setting", "layer"], sort=False, dropna=False)
        table = pd.DataFrame(
            {"setting": setting, "layer": layer} | dict(zip(part.label, part.score, strict=True))
            for (setting, layer), part in groups
        )
    else:
        title = "with 95% intervals"
        table = pd.concat(part for _, part in scores.groupby("target", sort=False))
        table = table[["target", "metric", "setting", "layer", "score", "low", "high"]]
    parts = [f"Scores of the {rows.probe[0]} probe, {title}:", _text(table)]
    if rows.noise.nunique() > 1:
        index = ["target", "metric", "setting", "layer"]
        curves = shown(rows).pivot_table("normalised_score", index, "noise", sort=False)
        curves = curves.rename(columns="{:g}".format).rename_axis(columns=None).reset_index()
        parts += ["", "Scores of normalised tokens, by the noise added to them:", _text(curves)]
    if len(figures := _figures(rows)):
        parts += ["", "Collapse figures, of one vector for each row:", _text(figures)]
    return "\n".join(parts)


def _alone_as_text(rows: pd.DataFrame) -> str:
    if "normalised_score" not in rows:
        return _text(rows)
    # Apart, since side by side the effect of normalising would read as that of noise.
    plain = rows[rows.noise == 0].drop(columns=rows.filter(like="normalised").columns)
    title = f"Scores of normalised tokens (copy: {rows['copy'][0]}), by the noise added to them:"
    curve = f"{title}\n{_text(_noise_curve(rows).reset_index())}"
    return curve if plain.empty else f"{_text(plain)}\n\n{curve}"


def _noise_curve(rows: pd.DataFrame) -> pd.DataFrame:
    curve = rows.pivot_table("normalised_score", "noise", "target", sort=False)
    return curve.rename_axis(columns=None).rename(index="{:g}".format)


def _text(table: pd.DataFrame) -> str:
    layers = ["" if pd.isna(layer) else str(int(layer)) for layer in table.get("layer", ())]
    table = (
        table.assign(layer=layers) if any(layers) else table.drop(columns="layer", errors="ignore")
    )
    moves = "metric" in table and table.metric.str.startswith("movement").any()
    return table.to_string(
        index=False, float_format=("{:.3g}" if moves else "{:.3f}").format, na_rep="-"
    )


def as_json(rows: pd.DataFrame) -> dict[str, Any]:
    """`scores` and `references` are by factor, at the deepest layer and the greatest amplitude."""
    # A factor has two kinds of movement, and its score is the one by token.
    main = rows[(rows.metric != "movement_pooled") | (rows.target == "movement_pooled")]
    main = main[~main.metric.isin(FOR_UNEVEN)]
    main = main[main.amplitude == main.amplitude.max()] if "amplitude" in rows else main
    whole = main if "setting" in rows else main.assign(setting="", layer=0)
    deepest = _scores(whole).drop_duplicates(["setting", "target"], keep="last")
    own, *others = deepest.set_index("target").groupby("setting", sort=False).score
    result = {"scores": json.loads(own[1].to_json())}
    if "setting" in rows:
        result["references"] = {setting: json.loads(x.to_json()) for setting, x in others}
    elif "normalised_score" in rows:
        result["noise_curve"] = json.loads(_noise_curve(rows).to_json(orient="index"))
    if {"setting", "amplitude"} <= set(rows):
        curves = planted_curves(rows)
        result["thresholds"] = json.loads(pd.Series(planted.thresholds(curves)).to_json())
        result["finding"] = _planted_finding(curves)
    return result | {"rows": json.loads(rows.to_json(orient="records"))}


def check_plot(path: Path) -> None:
    """Refuses, before the work, a file that can't be written after it."""
    require(
        path.suffix.lower() in _FORMATS and not path.is_dir(),
        f"--plot must name a file that ends in {', '.join(_FORMATS)}, not {path}.",
    )
    with naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    require_room(path.parent, 1)


def write_plot(rows: pd.DataFrame, path: Path) -> None:
    """A panel for each factor, and one for the rank. Bands are 95% intervals."""
    scores = _scores(_leading(rows))
    factors = list(
        scores[scores.metric == scores.groupby("target").metric.transform("first")].groupby(
            "target", sort=False
        )
    )
    if len(factors) > _MOST_PANELS:
        warn(f"The plot shows the first {_MOST_PANELS} of {len(factors)} factors.")
    ranks = _figures(rows).rename(columns={"standardised_rank": "score"})
    parts = [
        (name, METRICS.get(metric := part.metric.iloc[0], metric), part)
        for name, part in factors[:_MOST_PANELS]
    ]
    if len(ranks):
        parts.append(("collapse", "standardised rank", ranks))
    figure, axes = panels(len(parts), 4 if len(parts) > 6 else 3, (3.0, 2.4))
    colour: dict = colours(rows.setting) | {"raw": "tab:orange", "constant": "grey"}
    for ax, (title, metric, part) in zip(axes, parts, strict=True):
        for setting, line in part.groupby("setting", sort=False):
            if setting in _LEVELS:
                label, dashes = _LEVELS[setting]
                ax.axhline(line.score.iloc[0], color=colour[setting], ls=dashes, label=label)
                continue
            x = line.layer.to_numpy(float)
            ax.plot(x, line.score, label=setting, **style(colour, str(setting)))
            if "low" in line:
                ax.fill_between(x, line.low, line.high, color=colour[setting], alpha=0.15, lw=0)
        ax.set(title=title, xlabel="layer", ylabel=metric)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    legend_below(figure, axes[0])
    save(figure, path)
