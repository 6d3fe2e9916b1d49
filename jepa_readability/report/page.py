"""What every kind of study reports, and the page of a study of known factors."""

import abc
import functools
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from jepa_readability.audit.findings import printable
from jepa_readability.audit.verdict import THRESHOLDS, verdict_word
from jepa_readability.data.augmentation import Augmentation
from jepa_readability.data.plants import PLANTED, TARGETS
from jepa_readability.formats.arrays import numpy_entries
from jepa_readability.report import drawing, kept, pictures, planted, plots
from jepa_readability.report.drawing import Plot
from jepa_readability.report.plots import Metrics
from jepa_readability.report.scores import (
    file_name,
    final,
    noise_free,
    per_seed,
    read_results,
    write_results,
)
from jepa_readability.report.summary import collapses, comparisons, lead, summary, with_interval
from jepa_readability.runtime.config import section
from jepa_readability.runtime.errors import InputError, require, warn
from jepa_readability.runtime.files import read_json, write_bytes, write_text
from jepa_readability.training.workdir import Workdir

_LAST_LOSSES = 10
_THRESHOLDS = (
    "R² of the planted factor at each amplitude, as the median over seeds. A threshold is the "
    "amplitude at which an encoder reaches half the best score of `ceiling` or `supervised`, "
    "or an R² of 0.5 if the target has neither. `planted_strength` is the value without its sign, "
    "and `by_position` reads the tokens as well as their pooling."
)
_RESTORE = "Restore it, since nothing else says whether its scores are comparable."


class Report(abc.ABC):
    """A study's folder, as scores that can be compared, as text and as a page."""

    template: ClassVar[str]

    def __init__(self, folder: Workdir) -> None:
        self.folder = folder

    @abc.abstractmethod
    def scores(self) -> pd.DataFrame:
        """A `score_table`."""

    @abc.abstractmethod
    def configs(self) -> dict[str, dict]:
        """By setting, the keys that its scores rest on."""

    def probe_config(self, setting: str, probe: str) -> dict:
        return {}

    @abc.abstractmethod
    def write(self) -> Path:
        """Rewrites `results.csv` and the page, and returns the page's path."""

    @abc.abstractmethod
    def text(self) -> str:
        """The main results, for a terminal."""

    def read_basis(self, path: Path) -> dict:
        require(path.is_file(), f"{path} is missing. {_RESTORE}")
        return read_json(path, _RESTORE, dict)

    def write_page(self, figures: Iterable[Plot], **values: Any) -> Path:
        """Writes `report.html`, its plots to `figures/`, and its tables to `tables/`."""
        folder = self.folder
        page = drawing.render(self.template, figures, versions=folder.versions(), **values)
        for name, data in page.figures.items():
            write_bytes(folder.path / "figures" / name, data)
        write_text(folder.path / "report.html", page.page)
        with folder.locked():  # Shards that end together each write the report.
            drawing.write_beside(folder.path / "tables", page.tables)
        return folder.path / "report.html"


class Finding(NamedTuple):
    tone: str  # good, note or bad.
    headline: str
    detail: str


class FactorReport(Report):
    """A subclass adds to its `tables` and `plots`."""

    template = "report/study.html"

    def scores(self) -> pd.DataFrame:
        return per_seed(read_results(self.folder))

    def configs(self) -> dict[str, dict]:
        return self.folder.configs()

    def probe_config(self, setting: str, probe: str) -> dict:
        return self.read_basis(self.folder.setting(setting) / f"{probe}.json")

    @functools.cached_property
    def metrics(self) -> Metrics:
        metrics: dict[str, dict[int, pd.DataFrame]] = {}
        for name, seed, run in self.folder.all_runs():
            if rows := run.metrics():
                metrics.setdefault(name, {})[seed] = pd.DataFrame(rows).set_index("step")
        return metrics

    def tables(self, table: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
        """The summaries of these scores, each after its file's name and its legend."""
        scores = final(noise_free(table))
        legend = (
            "R² is the share of a number's variance that a probe explains, and accuracy is for a "
            "class. Where classes are uneven, balanced accuracy counts them alike. Each is the "
            "median over seeds, with the median of their 95% intervals. "
            "`raw` is the pixels, and `constant` guesses the mean or the commonest class."
        )
        by_factor = scores[scores.main].sort_values("target", kind="stable")
        yield (
            "factors",
            legend,
            summary(by_factor, ["measure", "probe_spots"], "probe", with_interval),
        )
        legend = "Movement when only one factor is redrawn: median [range] over seeds."
        moves = scores[~scores.main].sort_values("target", kind="stable")
        yield "movement", legend, summary(moves, ["measure"], None)
        if len(curves := self.planted_curves(table)):
            yield PLANTED, _THRESHOLDS, planted.table(curves)

    def planted_curves(self, table: pd.DataFrame) -> pd.DataFrame:
        return planted.curves(self._planted_scores(table))

    def _planted_scores(self, table: pd.DataFrame) -> pd.DataFrame:
        """The final scores of a planted factor by the leading probe, if the study has one."""
        configs = self.configs()
        amplitudes = {name: keys.get("plant.amplitude") for name, keys in configs.items()}
        rows = final(noise_free(table[table.main & table.target.isin(TARGETS)]))
        rows = rows.assign(amplitude=rows.setting.map(amplitudes)).dropna(subset="amplitude")
        # The ceiling stands among ridge's rows, whichever probe leads.
        top = rows.setting.isin([x for x in configs if configs[x].get("objective") == "ceiling"])
        rows = rows[top | (rows.probe == next(iter(rows.probe[~top]), None))]
        names = [re.sub(r"\+plant\.amplitude=(e\+|[^+ ])*", "", label) for label in rows.label]
        rows = rows.assign(encoder=[x.replace("supervised (online)", "supervised") for x in names])
        return rows[rows.encoder != "constant"]

    def lead(self, table: pd.DataFrame) -> tuple[str, tuple]:
        scores, configs = final(noise_free(table)), self.configs()
        rivals = [x for x in configs if configs[x].get("objective") not in planted.TOP_LINES]
        return lead(scores[scores.setting.isin(rivals)], configs)

    def planted_finding(self, table: pd.DataFrame) -> list[str]:
        rows = self._planted_scores(table)
        is_trained = (rows["copy"] != "none") & ~rows.encoder.isin(planted.TOP_LINES)
        trained = list(rows.encoder[is_trained].unique())
        return [kept.finding(planted.curves(rows), trained)] if trained else []

    def plots(self, table: pd.DataFrame, colours: Mapping) -> Iterator[Plot]:
        """Whichever figures these scores allow."""
        if (curves := self.planted_curves(table)).amplitude.nunique() > 1:
            yield Plot(PLANTED, "The planted factor", _THRESHOLDS, planted.figure(curves))
        yield from plots.final_scores(final(noise_free(table)), colours, "factors")
        yield from plots.noise_curves(table, colours)
        yield from plots.over_training(noise_free(table), colours, "factors_training")

    def pictures(self, examples: Mapping[str, np.ndarray]) -> Iterator[Plot]:
        yield plots.view_pairs(examples["pairs"])
        if PLANTED in examples:
            yield pictures.clean_and_planted(examples[PLANTED])

    def doubts(self) -> list[str]:
        """A sentence for each run whose loss is at chance, and one for outdated scores."""
        doubts, configs = [], self.configs()
        for name, seeds in self.metrics.items():
            chance = _chance_loss(configs[name])
            for seed, table in seeds.items():
                last = table.reindex(columns=["loss"]).loss.dropna().tail(_LAST_LOSSES).mean()
                if abs(last - chance) < 0.02 * chance:
                    doubts.append(
                        f"{name}, seed {seed}, has not learned: its loss of {last:.2f} is at "
                        f"chance, {chance:.2f}."
                    )
        results = read_results(self.folder)
        if probes := sorted(set(results.probe[results.outdated.eq(True)])):
            doubts.append(
                f"Some scores of {' and '.join(probes)} are outdated: their estimator has been "
                "corrected since. results.csv marks them, and `run` measures them again."
            )
        return doubts

    def text(self) -> str:
        table, failures = self.scores(), self.folder.failures()
        blocks = [
            f"{textwrap.fill(legend, 100)}\n\n{frame.map(_shown).to_string(index=False)}"
            for name, legend, frame in self.tables(table)
            if not frame.empty and name in ("scores", "factors", "movement", PLANTED)
        ]
        if not blocks:
            verdicts = _verdicts(self.metrics).map(_shown)
            blocks = ["No noise-free score has been measured."]
            blocks += (
                [] if verdicts.empty else [f"The latest audits:\n{verdicts.to_string(index=False)}"]
            )
        sentences = [] if failures else control_finding(self.metrics, self.configs())
        sentences += self.planted_finding(table)
        if not sentences and (sentence := self.lead(table)[0]):
            sentences = [sentence]
        lines = [
            *failures,
            *collapses(table),
            *self.doubts(),
            *(textwrap.fill(x, 100) for x in sentences),
        ]
        return "\n\n".join([*blocks, "\n".join(lines)]).rstrip()

    def write(self) -> Path:
        folder, configs, metrics = self.folder, self.configs(), self.metrics
        write_results(folder)
        table, colours, damage = self.scores(), drawing.colours(configs), folder.truncated_logs()
        figures = [*self.plots(table, colours), *plots.losses(metrics, colours)]
        figures += plots.audits(metrics, colours)
        if (path := folder.path / "examples.npz").exists():
            try:
                figures += self.pictures({k: x.read() for k, x in numpy_entries(path).items()})
            except (InputError, KeyError):
                remedy = "Delete it, and `run` draws them again."
                damage.append(
                    f"{path.name} is damaged, so the page has no example images. {remedy}"
                )
        for path in sorted(folder.path.glob("settings/*/pictures-*.npz"))[: plots.MOST_PANELS]:
            try:
                arrays = {key: entry.read() for key, entry in numpy_entries(path).items()}
                figures += pictures.of_setting(path.parent.name, arrays)
            except (InputError, KeyError):
                damage.append(f"{path} is damaged. Delete it, and `run` draws it again.")
        warn(*damage)
        described = folder.path / "data.txt"
        sentence, by = self.lead(table)
        sentence = " ".join([*self.planted_finding(table), sentence]).strip()
        control = [] if folder.failures() else control_finding(metrics, configs)
        first = ["audit"] if control else [file_name(x, *by) for x in ("scores", "factors") if by]
        augmented = (section(config, "augment") for config in configs.values())
        return self.write_page(
            sorted(figures, key=lambda plot: plot.name not in (PLANTED, *first)),
            name=folder.path.resolve().name,
            steps=max((step for *_, run in folder.all_runs() for step in run.steps()), default=0),
            finding=control,
            lead=sentence,
            tables=[entry for entry in self.tables(table) if not entry[-1].empty],
            comparisons=comparisons(final(noise_free(table))),
            verdicts=_verdicts(metrics),
            warnings=folder.failures() + collapses(table) + self.doubts() + damage,
            data=described.read_text(errors="replace") if described.is_file() else "",
            augmented=dict.fromkeys(
                x for keys in augmented if keys for x in Augmentation(**keys).effects()
            ),
            configs=configs,
        )


def _chance_loss(config: Mapping[str, Any]) -> float:
    """The cross-entropy of a uniform guess, for the objectives that classify, and otherwise NaN."""
    choices = 2 * config["train.batch"] - 1 if "simclr.temperature" in config else np.nan
    return float(np.log(config.get("dino.prototypes", choices)))


def _shown(cell: object) -> object:
    return printable(cell) if isinstance(cell, str) else cell


def _verdicts(metrics: Metrics) -> pd.DataFrame:
    """Each run's latest audit."""
    rows = []
    for name, seed, table in plots.audited(metrics):
        last = table.iloc[-1]
        bits = "-" if pd.isna(last.bits) else f"{last.bits:.2f} of {last.bits_max:.2f}"
        word = verdict_word(last.verdict, last.get("collapse"))
        rows.append((name, seed, table.index[-1], bits, word))
    return pd.DataFrame(rows, columns=["setting", "seed", "step", "bits", "verdict"])


def _endings(metrics: Mapping, configs: Mapping, objective: str) -> pd.DataFrame:
    """The latest audit of each run that has trained, with its loss around then."""
    rows = []
    for name in (name for name in metrics if configs[name]["objective"] == objective):
        for table in metrics[name].values():
            table = table.reindex(columns=["bits", "loss"])
            if step := table.bits.last_valid_index():
                loss = table.loss.loc[:step].dropna().tail(_LAST_LOSSES).mean()
                rows.append((table.bits[step], loss))
    return pd.DataFrame(rows, columns=["bits", "loss"])


def _span(values: pd.Series, form: str) -> str:
    low, high = format(values.min(), form), format(values.max(), form)
    return low if low == high else f"{low} to {high}"


def control_finding(metrics: Metrics, configs: Mapping) -> list[str]:
    """Sentences on I-JEPA's runs beside the collapse control's, or none unless there are both."""
    healthy, control = (_endings(metrics, configs, o) for o in ("ijepa", "ijepa_collapsing"))
    if healthy.empty or control.empty:
        return []
    bar = THRESHOLDS.bits
    passed, missed = (int((runs.bits >= bar).sum()) for runs in (healthy, control))
    learned = "I-JEPA learned" if passed == len(healthy) else "I-JEPA has not learned in every run"
    caught = f"is not caught in {missed} of {len(control)} runs" if missed else "is caught"
    lower = control.loss.max() < healthy.loss.min()
    return [
        "The audit asks how well a prediction picks out its own event's target among others: "
        f"0 bits is chance, and {bar:g} bit is the bar.",
        f"{learned}: {passed} of {len(healthy)} runs reach the bar, with "
        f"{_span(healthy.bits, 'z.2f')} bits.",
        f"The control, which is built to collapse, {caught}: it has {_span(control.bits, 'z.2f')} "
        f"bits, {'although its loss is lower,' if lower and not missed else 'and its loss is'} "
        f"{_span(control.loss, '.1g')} against {_span(healthy.loss, '.1g')}."
        + (" The loss alone would have picked the broken model." if lower and not missed else ""),
    ]
