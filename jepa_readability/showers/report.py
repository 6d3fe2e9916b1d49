"""What a study of showers adds to the report: particles' scores, beside Kakati's figures."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap

from jepa_readability.data.plants import PLANTED
from jepa_readability.report import plots
from jepa_readability.report.drawing import Plot, legend_below, panels
from jepa_readability.report.page import FactorReport
from jepa_readability.report.pictures import clean_and_planted
from jepa_readability.report.plots import (
    CURVE_MARKS,
    MARKS,
    PUBLISHED,
    curve,
    line_style,
    show_image,
    strip,
)
from jepa_readability.report.scores import READER, final, noise_free, reader
from jepa_readability.report.summary import over_seeds, seed_count, summary, with_range
from jepa_readability.study.presets import STEPS_PER_EPOCH

_MEASURES = {"z1": "d(z₁)", "z2": "d(z₂)", "energy": "d(ln E)"}
PAPER_STEPS = 250_000
_LAST_EPOCH = 499  # Kakati probes its final encoders one epoch short of the end.
_KEYS = ["published_as", "epochs", "probe", "probe_spots", "target"]
_VALUES = {"median": "published", "min": "published_min", "max": "published_max"}
# The config keys along which Kakati compares settings that are otherwise alike.
_FACTORS = {
    "condition": ("views.condition",),
    "training graininess": ("views.spots", "views.spots_max"),
    "predictor width": ("ijepa.predictor_width",),
    "predictor depth": ("ijepa.predictor_depth",),
}
_VIEWS = {"first": "view 1", "shared": "view 2,\nshape shared", "redrawn": "view 2,\nshape redrawn"}


class ShowerReport(FactorReport):
    template = "showers/report.html"

    def scores(self) -> pd.DataFrame:
        table = super().scores()
        is_d, order = table.metric == "d", {target: i for i, target in enumerate(_MEASURES)}
        table = table.assign(
            measure=table.measure.where(~is_d, table.target.map(_MEASURES)),
            main=table.main & ~(is_d & (table.target != "z1")),  # Shape is the study's subject.
        )
        return with_published(
            table.sort_values("target", key=lambda x: x.map(order), kind="stable")
        )

    def tables(self, table: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
        particles = table.metric.isin(("d", "movement"))
        yield from super().tables(table[~particles])
        scores = final(noise_free(table[particles]))
        legend = "d is 0 for a constant guess and about 0.67 if perfect: median [range] over seeds."
        yield "scores", legend, summary(scores, READER, "measure")
        if (shape := scores[scores.main]).probe.nunique() > 1:
            yield "probes", "d(z₁), by probe.", summary(shape, ["probe_spots"], "probe")
        legend = "Beside the paper: only measurements with its scale, step and probe."
        yield (
            "published",
            f"{legend} The last column is not measured here.",
            beside_published(table),
        )

    def plots(self, table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
        yield from super().plots(table[~table.metric.isin(("d", "movement"))], colours)
        scores = noise_free(table[table.metric == "d"])
        shape = scores[scores.main]
        yield from plots.final_scores(final(scores), colours, "scores")
        yield from plots.noise_curves(table[table.metric == "d"], colours)
        yield from by_factor(shape, self.configs(), colours)
        yield from against_movement(shape, table, colours)
        yield from plots.over_training(shape, colours, "training")
        yield from against_graininess(shape, colours)

    def pictures(self, examples: Mapping[str, np.ndarray]) -> Iterator[Plot]:
        yield from _pictures(examples)
        if PLANTED in examples:
            yield clean_and_planted(examples[PLANTED])


@functools.cache
def _published() -> pd.DataFrame:
    folder = Path(__file__).parent
    scores = pd.read_csv(folder / "published_scores.csv", comment="#")
    moves = pd.read_csv(folder / "published_movement.csv", comment="#")
    shape = scores.rename(columns=lambda name: name.removeprefix("z1_")).rename(columns=_VALUES)
    energy = scores.rename(columns={"energy_median": "published"}).dropna(subset="published")
    moves = moves.rename(columns=_VALUES)
    moves = moves.assign(epochs=_LAST_EPOCH * (moves.setting != "untrained"), probe_spots=1000)
    parts = [
        shape.assign(target="z1"),
        energy.assign(target="energy"),
        moves.assign(target="movement", probe="movement"),
    ]
    return pd.concat(parts).rename(columns={"setting": "published_as"})[[*_KEYS, *_VALUES.values()]]


def with_published(scores: pd.DataFrame) -> pd.DataFrame:
    """Adds the published median and range to the rows that have one, and NaN to the others."""
    epochs = (scores.step / STEPS_PER_EPOCH).where(scores.step != PAPER_STEPS, _LAST_EPOCH)
    known = _published().astype({"epochs": float})
    return scores.assign(epochs=epochs.astype(float)).merge(known, how="left", on=_KEYS)


def beside_published(table: pd.DataFrame) -> pd.DataFrame:
    """Every measurement that Kakati made in the same way, at the same step."""
    groups = table.dropna(subset="published").groupby(["label", "step", *READER, "target"])
    return pd.DataFrame(
        dict(zip(("setting", "step", "probe", "spots", "target"), key, strict=True))
        | {"seeds": seed_count(rows), "ours": over_seeds(rows)}
        | {"published": with_range(*rows[list(_VALUES.values())].iloc[0])}
        for key, rows in groups
    )


def by_factor(shape: pd.DataFrame, configs: Mapping[str, dict], colours: Mapping) -> Iterator[Plot]:
    for (probe, spots), scores in final(shape).groupby(READER):
        for factor, keys in _FACTORS.items():
            families: dict[str, list[str]] = {}
            for name in sorted(set(scores.setting)):
                rest = sorted((k, v) for k, v in configs[name].items() if k not in keys)
                families.setdefault(repr(rest), []).append(name)
            varied = [names for names in families.values() if len(names) > 1]
            if not varied:
                continue
            size = (5.4, 1 + 0.5 * max(map(len, varied)))
            figure, axes = panels(len(varied), 2, size, sharex=True)
            for ax, names in zip(axes, varied, strict=True):
                rows = scores[scores.setting.isin(names)]
                values = {r.label: [configs[r.setting][k] for k in keys] for r in rows.itertuples()}
                labels = sorted(values, key=values.__getitem__)
                strip(ax, rows, labels, colours)
                spans = (" to ".join(str(v) for v in values[label] if v) for label in labels)
                ax.set_yticklabels(list(map("{}\n{}".format, spans, labels)))
                ax.set_xlabel(_MEASURES["z1"])
            caption = f"The settings in a panel differ only in their {factor}. {MARKS}"
            title = f"Against {factor}, by {reader(probe, spots)}"
            yield Plot(f"{factor.replace(' ', '_')}_{probe}_{spots}", title, caption, figure)


def against_movement(shape: pd.DataFrame, table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
    moves = table[(table.target == "movement") & ~table.collapsed]
    keys = ["setting", "copy", "seed", "step", "probe_spots"]
    both = final(shape).merge(moves, on=keys, suffixes=("", "_movement"))
    for (probe, spots), scores in both.groupby(READER):
        figure, (ax,) = panels(1, size=(8, 4))
        for label, rows in scores.groupby("label"):
            colour = colours[rows.setting.iloc[0]]
            points: dict = line_style(rows, colours) | {"ls": "", "ms": 6}
            ax.plot(rows.score_movement, rows.score, label=label, **points)
            ax.plot(rows.published_movement[:1], rows.published[:1], color=colour, **PUBLISHED)
        ax.set(xlabel="movement", ylabel=_MEASURES["z1"], xscale="log")
        legend_below(figure, ax)
        caption = (
            "Movement is how far a token moves when only shape is redrawn, as a share of its "
            "distance between events. A point per seed; it is undefined for collapsed ones. Hollow "
            "diamonds, if any, are published medians."
        )
        title = f"Against movement, by {reader(probe, spots)}"
        yield Plot(f"movement_{probe}_{spots}", title, caption, figure)


def against_graininess(shape: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
    for probe, scores in final(shape).groupby("probe"):
        if scores.probe_spots.nunique() > 1:
            figure, (ax,) = panels(1, size=(8, 4))
            curve(ax, scores, "probe_spots", colours)
            xlabel = "spots per particle and layer in the probed images"
            ax.set(xlabel=xlabel, ylabel=_MEASURES["z1"], xscale="log")
            legend_below(figure, ax)
            title = f"Against the probe's graininess: {probe} probe"
            yield Plot(f"graininess_{probe}", title, CURVE_MARKS, figure)


def _pictures(examples: Mapping[str, np.ndarray]) -> Iterator[Plot]:
    layers = examples["first"].shape[-1]
    shown = np.unique(np.linspace(0, layers - 1, 4).round().astype(int))
    figure, axes = panels(len(_VIEWS) * len(shown), len(shown), (1.9, 1.8))
    for row, (key, label) in enumerate(_VIEWS.items()):
        for column, layer in enumerate(shown):
            ax = axes[row * len(shown) + column]
            show_image(ax, examples[key][..., layer])
            ax.set(title="" if row else f"layer {layer + 1}", ylabel="" if column else label)
    caption = (
        "One event, layer by layer. Both views show the same particles with independent spots. "
        "Redrawing the shape moves energy between layers."
    )
    yield Plot("views", "How views are built", caption, figure)

    figure, axes = panels(len(examples["grainy"]), size=(2.4, 2.5))
    for ax, image, spots in zip(axes, examples["grainy"], examples["graininess"], strict=True):
        show_image(ax, image[..., layers // 3])
        ax.set_title(f"{spots:,} spots")
    caption = "One layer of the same event, from few or many spots per particle."
    yield Plot("spots", "Graininess", caption, figure)

    if "context" in examples:
        grid = int(examples["grid"])
        figure, axes = panels(len(examples["context"]), 4, (1.9, 1.9))
        palette = ListedColormap(["#f4f4f4", "#1f4478", "#f0a030"])
        masks = zip(axes, examples["context"], examples["targets"], strict=True)
        for ax, context, targets in masks:
            role = np.zeros(grid**2)
            role[context], role[targets] = 1, 2
            ax.imshow(role.reshape(grid, grid), cmap=palette, vmin=0, vmax=2)
            ax.set(xticks=[], yticks=[])
        caption = (
            "Masks from one batch. The encoder sees the dark tokens of view 1, and the predictor "
            "is asked for the mid-toned ones of view 2. The palest are unused."
        )
        yield Plot("masks", "I-JEPA's masks", caption, figure)
