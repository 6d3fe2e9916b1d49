"""The rows of `probe`: as text and as JSON."""

import json
import textwrap
from collections.abc import Mapping
from typing import Any

import pandas as pd

from jepa_readability.data.plants import PLANTED, TARGETS
from jepa_readability.report import kept, planted, sensitivity
from jepa_readability.report.scores import FOR_UNEVEN, REFERENCES, metric_order, shown

TWIN = "_untrained"  # Ends the setting of a named encoder's untrained twin.
FIGURES = (
    "collapse",
    "standardised_rank",
    "directions",
    "possible_directions",
    "rankme",
    "alpha_req",
    "dc_ratio",
)


def cleanest_scores(rows: pd.DataFrame) -> pd.DataFrame:
    """At the least noise, and averaged over a probe's seeds."""
    cleanest = rows[(rows.noise == rows[rows.setting != "constant"].noise.min())]
    some = pd.concat([cleanest[cleanest.setting != "constant"], rows[rows.setting == "constant"]])
    some = some.astype(dict.fromkeys(("score", "low", "high"), float))
    groups = some.groupby(["setting", "layer", "target", "metric"], sort=False, dropna=False)
    return groups[["score", "low", "high"]].mean().reset_index()


def leading_first(rows: pd.DataFrame) -> pd.DataFrame:
    """The metrics to show, with each factor's leading one first."""
    return shown(rows).sort_values("metric", key=lambda x: x.map(metric_order), kind="stable")


def figures_by_layer(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.reindex(columns=rows.columns.union(FIGURES, sort=False))
    layers = rows.dropna(subset="collapse").drop_duplicates(["setting", "layer"])
    table = layers.filter(["setting", "layer", "layer_name", *FIGURES])
    return table.astype(dict.fromkeys(("directions", "possible_directions"), int))


def planted_curves(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows[rows.target.isin(TARGETS) & (rows.setting != "constant")]
    rows = rows[rows.noise <= rows.noise[rows.setting != "ceiling"].min()]
    return planted.curves(by_encoder(rows))


def by_encoder(rows: pd.DataFrame) -> pd.DataFrame:
    """With an `encoder`: each layer of a lone one, and the last layer of any other setting."""
    first = rows.setting.iloc[0]
    is_lone = first in ("trained", "untrained") and set(rows.setting) <= {first, *REFERENCES}
    by_layer = is_lone & (rows.setting == first)
    is_last = rows.layer.fillna(0) == rows.layer.fillna(0).groupby(rows.setting).transform("max")
    names = rows.setting.where(~by_layer, "layer " + rows.layer.astype(str))
    return rows.assign(encoder=names)[by_layer | is_last]


def planted_finding(rows: pd.DataFrame) -> str:
    is_sweep = sensitivity.is_sweep(rows)
    curves = by_encoder(rows) if is_sweep else planted_curves(rows)
    judged = [x for x in curves.encoder.unique() if x not in REFERENCES and not x.endswith(TWIN)]
    return (sensitivity.finding if is_sweep else kept.finding)(curves, judged)


def as_text(rows: pd.DataFrame) -> str:
    if "setting" not in rows:
        return _alone_as_text(rows)
    if "finding" in rows.attrs:
        return f"{tables_as_text(rows)}\n\n{_comparison_as_text(rows.attrs)}"
    if "amplitude" not in rows and not sensitivity.is_sweep(rows):
        return tables_as_text(rows)
    finding = textwrap.fill(planted_finding(rows), 100)
    return f"{tables_as_text(rows)}\n\n{finding}".rstrip()


def _comparison_as_text(attrs: Mapping) -> str:
    finding = "\n".join(textwrap.fill(line, 100) for line in attrs["finding"].splitlines())
    if not attrs.get("comparisons"):
        return finding
    table = pd.DataFrame(attrs["comparisons"])
    table["p_value"] = table.p_value.map("{:.2g}".format)
    return f"Paired differences, with 95% intervals:\n{_text(table)}\n\n{finding}"


def tables_as_text(rows: pd.DataFrame) -> str:
    """For rows that have a `setting`."""
    if sensitivity.is_sweep(rows):
        return sensitivity.table(by_encoder(rows))
    if "amplitude" in rows:
        title = f"R² of the planted factor by amplitude, by the {rows.probe[0]} probe:"
        return f"{title}\n{planted.table(planted_curves(rows)).to_string(index=False)}"
    scores = cleanest_scores(leading_first(rows))
    if scores[scores.setting == scores.setting[0]].layer.nunique() > 1:
        title = "by layer; the rows and the plot have their intervals"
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
    if len(figures := figures_by_layer(rows)):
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
    listed = {"rows": json.loads(rows.to_json(orient="records"))}
    if sensitivity.is_sweep(rows):
        return {"finding": planted_finding(rows)} | listed
    # A factor has two kinds of movement, and its score is the one by token.
    main = rows[(rows.metric != "movement_pooled") | (rows.target == "movement_pooled")]
    main = main[~main.metric.isin(FOR_UNEVEN)]
    main = main[main.amplitude == main.amplitude.max()] if "amplitude" in rows else main
    whole = main if "setting" in rows else main.assign(setting="", layer=0)
    deepest = cleanest_scores(whole).drop_duplicates(["setting", "target"], keep="last")
    own, *others = deepest.set_index("target").groupby("setting", sort=False).score
    result = {"scores": json.loads(own[1].to_json())}
    if "setting" in rows:
        result["references"] = {setting: json.loads(x.to_json()) for setting, x in others}
    elif "normalised_score" in rows:
        result["noise_curve"] = json.loads(_noise_curve(rows).to_json(orient="index"))
    if {"setting", "amplitude"} <= set(rows):
        curves = planted_curves(rows).query(f"target == '{PLANTED}'")
        result["thresholds"] = json.loads(pd.Series(planted.thresholds(curves)).to_json())
        result["finding"] = planted_finding(rows)
    result |= json.loads(pd.Series(rows.attrs, dtype=object).to_json())
    return result | listed
