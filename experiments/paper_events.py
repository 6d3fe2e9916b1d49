"""Probes encoders at the paper's size, on the events of Kakati's own probes.

command: python -m experiments.paper_events raw untrained --events=kakati_events.npz --out=rows.csv
cost: about a minute for each attention probe on an H100, and 1 to 3 hours on a CPU core

An encoder is `raw`, `untrained`, a run's folder or an exported file. `--events` holds the particles
of 10,000 events to fit, 1,000 to select and 1,000 to test: `mask`, `energy`, `xy` and `z`, as in
the files of `simulate`. Our simulator draws their spots. Each attention fit is also scored on our
own test events, so that two scores of one fit differ by the test set alone. Without `--events`,
all the events are ours.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from absl import app, flags

from experiments.speed.machine import hardware
from jepa_readability.data.source import Labels, evaluation_key
from jepa_readability.encoders.model import Model
from jepa_readability.encoders.saved import load_encoder
from jepa_readability.formats.arrays import read_npz
from jepa_readability.probes.attention import ProbeConfig, best_fits, scaled
from jepa_readability.probes.movement import collapse_columns
from jepa_readability.runtime import devices
from jepa_readability.runtime.files import write_text
from jepa_readability.runtime.plan import default_plan
from jepa_readability.showers.attention import NETWORKS, masked_last
from jepa_readability.showers.linear import LinearProbe
from jepa_readability.showers.score import median_error, score_rows, scores_by_target
from jepa_readability.showers.source import labels_of, simulate
from jepa_readability.simulator import Events, World, profiles, streams
from jepa_readability.simulator.jets import Jet
from jepa_readability.simulator.views import render_events
from jepa_readability.study.sweep import make_sweep

WORLD = World()
_PARTICLES = ("mask", "xy", "z", "energy")
_CHUNK = 100


class ProbeEvents(NamedTuple):
    """The events to fit and to select, and then one or two test sets of the same size."""

    images: np.ndarray
    labels: Labels
    tests: tuple[str, ...]
    size: int  # Up to the end of the first test set.

    @property
    def first(self) -> Labels:
        return Labels(*(x[: self.size] for x in self.labels))


def render(particles: dict[str, np.ndarray], spots: int) -> np.ndarray:
    """Images of these particles, with the random numbers that `simulate` gives to its spots."""
    plan = default_plan()

    @jax.jit
    def images(numbers: jax.Array, jets: Jet, z: jax.Array) -> jax.Array:
        keys = streams(evaluation_key(), numbers).spots
        shapes = profiles.shape_from_factors(z, jets.energy, WORLD.material)
        return render_events(keys, jets, shapes, spots, WORLD, plan.render_chunk).image

    count, chunks = len(particles["mask"]), []
    for numbers in np.array_split(np.arange(count), max(count // _CHUNK, 1)):
        jets = Jet(*(particles[name][numbers] for name in Jet._fields))
        chunks.append(np.asarray(images(numbers, jets, particles["z"][numbers])))
    return np.concatenate(chunks)


def probe_events(file: str | None, spots: int, size: int) -> ProbeEvents:
    """`size` counts our own events, if there is no `file`."""

    def particles_of(events: Events) -> dict[str, np.ndarray]:
        return {name: getattr(events, name) for name in _PARTICLES}

    def labels(particles: dict[str, np.ndarray]) -> Labels:
        return masked_last(labels_of(**particles, face=WORLD.face))

    if not file:
        ours = simulate(size, spots)
        return ProbeEvents(ours.image, labels(particles_of(ours)), ("ours",), size)
    theirs = read_npz(file, _PARTICLES)
    first, size = labels(theirs), len(theirs["mask"])
    ours, test = simulate(size, spots), first.splits.test
    # Behind the same training events, so that energy is standardised alike in both test sets.
    swapped = {
        name: np.concatenate([theirs[name][: test.start], values[test]])
        for name, values in particles_of(ours).items()
    }
    both = (np.concatenate([a, b[test]]) for a, b in zip(first, labels(swapped), strict=True))
    images = np.concatenate([render(theirs, spots), ours.image[test]])
    return ProbeEvents(images, Labels(*both), ("kakati", "ours"), size)


def attention_rows(
    tokens: np.ndarray, events: ProbeEvents, variant: str, config: ProbeConfig
) -> Iterator[dict]:
    labels, (train, validation, test) = events.labels, events.first.splits
    splits = events.first.splits._replace(test=slice(test.start, len(tokens)))

    def judge(predictions: np.ndarray) -> np.ndarray:
        return median_error(predictions, labels, validation).mean(1)

    tokens = scaled(tokens, train.stop, variant == "standardised")
    best = best_fits(NETWORKS[variant], tokens, labels, splits, judge, config)
    for seed, predictions, step in zip(config.seeds, best.predictions, best.step, strict=True):
        for number, part in enumerate(np.split(predictions, len(events.tests))):
            start = test.start + number * len(part)
            scores = scores_by_target(part, labels, slice(start, start + len(part)))
            for row in score_rows(scores, probe_seed=seed, best_step=step):
                yield {"test_events": events.tests[number], **row}


def linear_rows(tokens: np.ndarray, events: ProbeEvents) -> Iterator[dict]:
    for row in LinearProbe(noise=(0.0, 0.01)).fit(tokens[: events.size], events.first):
        yield {"test_events": events.tests[0], **row}


def open_encoder(name: str, seed: int) -> tuple[Model, dict]:
    """The model, and the columns that say which it is."""
    if name in ("raw", "untrained"):
        setting = make_sweep("paper", [name]).settings[0]
        seed = seed if setting.seeded else 0
        return setting.reference(name, seed), {"setting": name, "seed": seed, "step": 0}
    path = Path(name)
    columns = {"setting": path.stem, "seed": seed}
    if path.is_dir():
        columns = {"setting": path.parent.name, "seed": int(path.name.removeprefix("seed"))}
    encoder = load_encoder(path)
    return encoder.model(), columns | {"step": encoder.step}


def main(arguments: Sequence[str]) -> None:
    options = flags.FLAGS
    devices.set_up()
    config = ProbeConfig(options.steps, patience=options.patience)
    events = probe_events(options.events, options.spots, options.size)
    encoded = []
    for name in arguments[1:]:
        model, columns = open_encoder(name, options.seed)
        tokens = model.tokens(events.images)
        encoded.append((tokens, columns | collapse_columns(tokens)))

    def fit(job: tuple) -> list[dict]:
        probe, (tokens, columns) = job
        if probe == "linear":
            rows = linear_rows(tokens, events)
        else:
            rows = attention_rows(tokens, events, probe, config)
        return [columns | {"probe": probe, "probe_spots": options.spots} | row for row in rows]

    # On threads, one fit's work on the host passes while the accelerator does another's.
    fits = devices.on_threads(fit, list(itertools.product(options.probes, encoded)))
    table = pd.DataFrame(itertools.chain.from_iterable(fits)).assign(hardware=hardware())
    write_text(Path(options.out), table.to_csv(index=False, float_format="%.5g"))


if __name__ == "__main__":
    flags.DEFINE_string("events", None, "The paper's particles, as an .npz file.")
    flags.DEFINE_string("out", "rows.csv", "Where the rows go.")
    flags.DEFINE_list("probes", ["attention"], "Any of linear, attention and its variants.")
    flags.DEFINE_integer("spots", 1000, "The graininess of the probed images.")
    flags.DEFINE_integer("seed", 1, "Of the untrained encoder, or of an exported one's run.")
    flags.DEFINE_integer("steps", ProbeConfig.steps, "Of an attention probe.")
    flags.DEFINE_integer("patience", 0, "Stops it this many steps after its best. 0 never does.")
    flags.DEFINE_integer("size", 12_000, "The number of our own events, without --events.")
    app.run(main)
