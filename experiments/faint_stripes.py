"""What pretrained models keep of stripes in CIFAR-10, and how far the method can be trusted.

command: python -m experiments.faint_stripes --cifar=cifar10.zip
cost: about 90 minutes on one core, and under 35 minutes for each run

- `sentences`: DINOv2-small at three sizes, with four times the images, and with other stripes.
- `curves`: the sweep of three models at their own sizes, which `--figure` draws.
- `repeats`: the sweep on separate sets of images, beside ridge on a whole set at every amplitude.

Each run adds its rows to `results/stripes_PART.csv`, and a run that has rows is skipped.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags
from transformers import AutoModel

import jepa_readability as jr
from experiments.scores import cifar
from jepa_readability.data.stored import StoredImages
from jepa_readability.encoders.candidates import Conditions, Torch
from jepa_readability.encoders.model import Model
from jepa_readability.probes.ridge import Ridge
from jepa_readability.report import drawing, layers, planted, sensitivity
from jepa_readability.runtime.files import write_text
from jepa_readability.scoring.sensitivity import IMAGES, sweep

RESULTS = Path(__file__).parent / "results"
DINO = "facebook/dinov2-small"
LAYERS = [1, 4, 8, 12]
MODELS = {DINO: LAYERS, "google/vit-base-patch16-224": LAYERS, "microsoft/resnet-50": [1, 2, 3, 4]}
# Pixels, images and stripes. The last three change how many patches of 14 pixels a stripe spans:
# a little over one, exactly one, and two.
SENTENCES = (
    *((side, 600, 8) for side in (98, 112, 224)),
    (112, 2400, 8),
    *((side, 600, stripes) for side, stripes in ((112, 7), (98, 7), (112, 4))),
)
SETS, SMALL = 5, 98
# These give ridge over four times the passes that a sweep takes for a frequency.
RIDGE_FREQUENCIES, RIDGE_AMPLITUDES = (2, 8), sensitivity.AMPLITUDES[3:]
RIDGE_IMAGES = 300
COLUMNS = ["setting", "layer", "frequency", "pooling", "target", "score", "low", "high"]


@functools.cache
def images() -> np.ndarray:
    pixels, _ = cifar.images(flags.FLAGS.cifar, SETS * IMAGES // 10)
    return np.random.default_rng(0).permutation(pixels)


def counted(name: str) -> tuple[Any, list[int]]:
    """A pretrained model, and the sizes of the batches that it gets. Its twin's aren't counted."""
    model, sizes = AutoModel.from_pretrained(name), []
    model.register_forward_hook(lambda *call: sizes.append(len(call[-1].last_hidden_state)))
    return model, sizes


def sentence(side: int, count: int, stripes: int) -> pd.DataFrame:
    class Stripes(jr.Pattern):
        def render(self, key: Any, image: Any, value: Any) -> Any:
            return image + self.amplitude * value * self.stripes(image.shape, stripes)

    result = jr.evaluate(
        f"hf:{DINO}", images()[:count], layers=[1, 6, 9, 12], plants=Stripes(0.1), image_size=side
    )
    rows = result.table.filter([*COLUMNS, "bound", "rows_needed"])
    return rows.assign(finding=pd.Series([result.finding]))


def curve(name: str) -> pd.DataFrame:
    model, sizes = counted(name)
    result = jr.evaluate(model, images()[:IMAGES], layers=MODELS[name], plants="sweep")
    return result.table[COLUMNS].assign(passes=sum(sizes))


def repeat(number: int) -> pd.DataFrame:
    own = images()[number * IMAGES :][:IMAGES]
    data, (module, sizes), plan = jr.Dataset(own), counted(DINO), Ridge().plan
    source, std = StoredImages(data, data.scale), np.float32(data.scale.std)
    conditions = Conditions(source, plan, IMAGES, seed=1, all_layers=True, planted=True)
    model = next(Torch(module, image_size=SMALL).models(conditions)).model
    swept = pd.DataFrame(sweep(model, source.probe_set(IMAGES, plan), std, LAYERS, "auto"))
    swept = swept.assign(method="sweep", passes=sum(sizes) / swept.frequency.nunique())
    by_ridge = (by_regression(model, own[:RIDGE_IMAGES], std, n) for n in RIDGE_FREQUENCIES)
    return pd.concat([swept, *by_ridge]).filter(["method", *COLUMNS, "passes"])


def by_regression(model: Model, clean: np.ndarray, std: np.ndarray, frequency: int) -> pd.DataFrame:
    """Thresholds where ridge's R² passes 0.5, for the value or its size, whichever comes first."""
    value = np.random.default_rng(frequency).uniform(-1, 1, len(clean))
    stripes = value[:, None, None, None] * std * jr.Pattern.stripes(clean.shape[1:], frequency)
    data, rows = jr.Dataset(clean, {"value": value, "size": np.abs(value)}), []
    examples = StoredImages(data, data.scale).probe_set(len(clean), Ridge().plan).crossed()
    for amplitude in RIDGE_AMPLITUDES:
        planted_set = examples._replace(inputs=(clean + amplitude * stripes)[examples.rows])
        for layer, scores in Ridge().by_layer(model, planted_set, LAYERS):
            rows += [x | {"layer": layer.number, "amplitude": amplitude} for x in scores.rows]

    def crossing(scores: pd.DataFrame, column: str) -> float:
        lines = scores.assign(encoder=scores.target, score=scores[column])
        return pd.Series(planted.thresholds(lines)).min()

    ends = {"score": "score", "low": "high", "high": "low"}
    about = {
        "method": "ridge",
        "frequency": frequency,
        "passes": len(clean) * len(RIDGE_AMPLITUDES),
    }
    return pd.DataFrame(
        about | {"layer": layer} | {key: crossing(own, column) for key, column in ends.items()}
        for layer, own in pd.DataFrame(rows).groupby("layer")
    )


def runs(part: str) -> Iterator[tuple[str, Callable[[], pd.DataFrame]]]:
    if part == "sentences":
        for case in SENTENCES:
            yield (
                "{} pixels, {} images, {} stripes".format(*case),
                functools.partial(sentence, *case),
            )
    if part == "curves":
        yield from ((name, functools.partial(curve, name)) for name in MODELS)
    if part == "repeats":
        yield from ((f"set {n}", functools.partial(repeat, n)) for n in range(SETS))


def precision(rows: pd.DataFrame) -> pd.DataFrame:
    """How far the logarithms of thresholds vary between sets, and how far their intervals say."""
    rows = rows.assign(log=np.log(rows.score), error=np.log(rows.high / rows.low) / (2 * 1.96))
    cells = rows.fillna({"pooling": "auto"}).groupby(["method", "pooling", "frequency", "layer"])
    cells = cells.agg(
        sets=("log", "count"),
        found=("log", "std"),
        said=("error", "mean"),
        passes=("passes", "mean"),
    )
    return cells[cells.sets == SETS]


def draw(rows: pd.DataFrame, path: Path) -> None:
    figure, axes = drawing.panels(len(MODELS), size=(3.6, 3.6), sharey=True)
    for ax, (name, own) in zip(axes, rows.groupby("run", sort=False), strict=True):
        sensitivity.draw(ax, layers.by_encoder(own), "position")
        ax.set_title(str(name).partition("/")[2])
        ax.legend(frameon=False, fontsize=7, ncols=2)
    sensitivity.scale(axes[0], rows)
    drawing.save(figure, path)


def main(_: Sequence[str]) -> None:
    folder = Path(flags.FLAGS.results)
    for part in flags.FLAGS.parts:
        path = folder / f"stripes_{part}.csv"
        tables = [pd.read_csv(path)] if path.exists() else []
        for name, measure in runs(part):
            if not any((table.run == name).any() for table in tables):
                tables.append(measure().assign(run=name))
                write_text(path, pd.concat(tables).to_csv(index=False, float_format="%.4g"))
        if part == "repeats":
            print(precision(pd.concat(tables)).round(3).to_string())
        if part == "curves" and flags.FLAGS.figure:
            draw(pd.concat(tables, ignore_index=True), Path(flags.FLAGS.figure))


if __name__ == "__main__":
    flags.DEFINE_string("cifar", None, "CIFAR-10's images, by class.", required=True)
    flags.DEFINE_list("parts", ["repeats", "sentences", "curves"], "Which parts.")
    flags.DEFINE_string("results", str(RESULTS), "The folder of the tables to add to.")
    flags.DEFINE_string("figure", None, "A file for the figure of the curves.")
    app.run(main)
