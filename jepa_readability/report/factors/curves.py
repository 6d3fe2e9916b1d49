"""What was logged during training."""

from collections.abc import Iterator, Mapping

import pandas as pd

from jepa_readability.objectives.protocol import RESERVED
from jepa_readability.report.drawing import Plot, legend_below, panels, style
from jepa_readability.training.workdir import Workdir

_MOST_POINTS = 500
_AUDITED = {
    "loss": "loss",
    "bits": "bits",
    "category_share": "position's share of query variance",
    "query_rank": "effective rank of queries",
    "candidate_rank": "effective rank of candidates",
}


def verdict_word(verdict: str, kinds: object = None) -> str:
    """The retrieval verdict in a study, with the kinds of collapse if a list of them was logged.

    It never says `collapsed`, which there means an encoder's constant tokens.
    """
    word = "degenerate" if verdict == "collapsed" else verdict
    return f"{word} ({', '.join(kinds)})" if isinstance(kinds, list) and kinds else word


def read_metrics(folder: Workdir) -> dict[str, dict[int, pd.DataFrame]]:
    """Each run's metrics by step, by setting and seed."""
    metrics: dict[str, dict[int, pd.DataFrame]] = {}
    for name, seed, run in folder.all_runs():
        if rows := run.metrics():
            metrics.setdefault(name, {})[seed] = pd.DataFrame(rows).set_index("step")
    return metrics


def losses(metrics: Mapping[str, Mapping[int, pd.DataFrame]], colours: Mapping) -> Iterator[Plot]:
    if not metrics:
        return
    figure, axes = panels(len(metrics))
    for ax, (name, seeds) in zip(axes, metrics.items(), strict=True):
        series = [table.loss.dropna() for table in seeds.values() if "loss" in table]
        for loss in series:
            window = 1 + len(loss) // _MOST_POINTS
            ax.plot(loss.rolling(window, min_periods=1).mean()[::window], color=colours[name], lw=1)
        ax.set(xlabel="step", ylabel="loss")
        ax.set_title(name)
        if series and all((loss > 0).all() for loss in series):
            ax.set_yscale("log")
    caption = (
        "One line per seed. A low loss need not mean a good encoder: I-JEPA's is lowest when its "
        "targets hold little but their position."
    )
    yield Plot("losses", "Training loss", caption, figure)


def named_metrics(
    metrics: Mapping[str, Mapping[int, pd.DataFrame]], colours: Mapping
) -> Iterator[Plot]:
    """What objectives logged with `log_metric`."""
    lines: dict[tuple[str, str], list[pd.Series]] = {}
    for name, seeds in metrics.items():
        for table in seeds.values():
            for key in filter(lambda key: not RESERVED.fullmatch(key), table):
                lines.setdefault((name, key), []).append(table[key].dropna())
    if not lines:
        return
    figure, axes = panels(len(lines))
    for ax, ((name, key), series) in zip(axes, lines.items(), strict=True):
        for values in series:
            ax.plot(values.iloc[:: 1 + len(values) // _MOST_POINTS], color=colours[name], lw=1)
        ax.set_xlabel("step")
        ax.set_title(f"{name}: {key}")
    yield Plot("metrics", "The objectives' own metrics", "One line per seed.", figure)


def _audited(metrics: Mapping[str, Mapping[int, pd.DataFrame]]) -> list[tuple]:
    """(setting, seed, the rows that hold an audit) for each run that has any."""
    return [
        (name, seed, table.dropna(subset="verdict"))
        for name, seeds in metrics.items()
        for seed, table in seeds.items()
        if "verdict" in table
    ]


def audits(metrics: Mapping[str, Mapping[int, pd.DataFrame]], colours: Mapping) -> Iterator[Plot]:
    if not (runs := _audited(metrics)):
        return
    figure, axes = panels(len(_AUDITED))
    for ax, (key, label) in zip(axes, _AUDITED.items(), strict=True):
        for name, _, table in runs:
            values = table.reindex(columns=[key])[key].astype(float)
            every = 1 + len(values) // 8
            ax.plot(values, lw=1, label=name, markevery=every, **style(colours, name))
        ax.set(xlabel="step", ylabel=label)
    if any("loss" in table and (table.loss > 0).any() for *_, table in runs):
        axes[0].set_yscale("log")
    axes[1].axhline(1, color="grey", lw=0.8)
    legend_below(figure, axes[1])
    caption = (
        "One line per seed, on one fixed batch. Bits say how well a prediction picks out its own "
        "target among those of other events at the same position: 0 is chance, and under 1 "
        "(grey line) is a failure, whatever the loss. Objectives without positions have no share."
    )
    yield Plot("audit", "The collapse audit during training", caption, figure)


def verdicts(metrics: Mapping[str, Mapping[int, pd.DataFrame]]) -> pd.DataFrame:
    """Each run's latest audit."""
    rows = []
    for name, seed, table in _audited(metrics):
        last = table.iloc[-1]
        bits = "-" if pd.isna(last.bits) else f"{last.bits:.2f} of {last.bits_max:.2f}"
        word = verdict_word(last.verdict, last.get("collapse"))
        rows.append((name, seed, table.index[-1], bits, word))
    return pd.DataFrame(rows, columns=["setting", "seed", "step", "bits", "verdict"])
