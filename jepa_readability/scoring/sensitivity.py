"""A contrast sensitivity curve: the weakest stripes that each layer shows, at each frequency.

The clean images are encoded once. Each amplitude then takes only a few of them again, with stripes.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from jepa_readability.data.folds import Fold
from jepa_readability.data.plants import PLANTED, Pattern
from jepa_readability.data.source import ProbeSet
from jepa_readability.data.statistics import Score, bootstrap, generator
from jepa_readability.encoders.layers import Layer
from jepa_readability.encoders.model import Layers, Model
from jepa_readability.probes import by_position
from jepa_readability.probes.by_position import POSITION
from jepa_readability.probes.matched import Content, changes
from jepa_readability.probes.regression import standardising
from jepa_readability.report.sensitivity import AMPLITUDES, POOLED, THRESHOLD

IMAGES = 480  # By default.
_PAIRED_SHARE, _FEWEST_PAIRS = 0.1, 48
_CALIBRATION, _CALIBRATING = 8, 0.3  # Images, and their amplitude.
_FIRST = AMPLITUDES.index(0.1)
_LARGEST_SIDE = 256  # Models shrink larger images, and finer stripes with them.
_STEEPEST = 3  # The power of the amplitude that d′ is taken to grow by, at most.

Key = tuple[int, str]  # A layer, and how it is read.


def frequencies(shape: tuple[int, ...]) -> list[int]:
    """Stripes along the image's shorter side: each octave, up to three in 8 pixels."""
    most = max(3 * min(*shape[:2], _LARGEST_SIDE) // 8, 1)
    return [*(2**n for n in range((most - 1).bit_length())), most]


def sweep(
    model: Model, examples: ProbeSet, std: np.ndarray, layers: Layers, pooling: str
) -> Iterator[dict]:
    """A row for each frequency, layer and reading. `std` is the unit of an amplitude."""
    folds = examples.crossed().folds
    # Each fold needs its share of the pairs, to learn the signal, to validate and to be tested.
    each = max(int(_PAIRED_SHARE * examples.size), _FEWEST_PAIRS) // len(folds)
    paired = np.concatenate([generator(0).permutation(fold.test)[:each] for fold in folds])
    some = examples.inputs[paired].astype(np.float32)
    waves = {n: std * Pattern.stripes(some.shape[1:], n) for n in frequencies(some.shape[1:])}
    readers = {
        f"{POSITION} {frequency}": by_position.weighted_tokens(
            model, layers, *(some[:_CALIBRATION] + x * wave for x in (_CALIBRATING, -_CALIBRATING))
        )
        for frequency, wave in waves.items()
    }
    # Clean images must reach the model as those with stripes do, which are floats.
    model = model.after(lambda images: np.asarray(images, np.float32))
    clean = by_position.encode(model, examples.inputs, layers, pooling, readers)

    def respond(name: str, wave: np.ndarray, amplitude: float) -> dict[Key, Response]:
        images = some + amplitude * wave
        found = by_position.encode(model, images, layers, pooling, {name: readers[name]})
        return {key: detectors[key].respond(x) for key, x in _readings(found, name)}

    detectors: dict[Key, Detector] = {}
    for frequency, wave in tqdm(waves.items(), "frequencies", leave=False, delay=2):
        name = f"{POSITION} {frequency}"
        for key, x in _readings(clean, name):
            if key not in detectors or key[1] == POSITION:
                detectors[key] = Detector(x, folds, paired)
        ladder = _climb(functools.partial(respond, name, wave))
        for layer, reading in detectors:
            score = threshold({x: ladder[x][layer, reading] for x in sorted(ladder)})
            about = {"layer": layer, "frequency": frequency, "pooling": reading}
            yield about | {"target": PLANTED, "metric": THRESHOLD} | score._asdict()


def _readings(layers: Sequence[Layer], name: str) -> Iterator[tuple[Key, np.ndarray]]:
    for layer in layers:
        _, pooled = by_position.pooled_embedding(layer.features)
        yield (layer.number, POOLED), pooled
        if name in layer.features:
            yield (layer.number, POSITION), np.hstack([pooled, layer.features[name]])


class Response(NamedTuple):
    """A reader's outputs for clean images, and for some of them without stripes and with."""

    clean: np.ndarray
    before: np.ndarray
    after: np.ndarray

    @property
    def spread(self) -> np.ndarray:
        """The root of the mean of the variances with stripes and without."""
        variance = self.clean.var(0)
        # The pairs show how stripes change it, and all the clean images what it was.
        striped = (variance + self.after.var(0) - self.before.var(0)).clip(0)
        return np.sqrt((variance + striped) / 2).clip(1e-150)

    @property
    def d_prime(self) -> np.ndarray:
        return (self.after - self.before).mean(0) / self.spread


class Detector:
    """Tells images with stripes from those without, in folds that test every image."""

    def __init__(self, clean: np.ndarray, folds: Sequence[Fold], paired: np.ndarray) -> None:
        self._clean, self._folds, self._paired = clean, folds, paired
        scale = standardising(clean, clean)[1]
        scale[scale == 0] = scale.max() or 1  # Stripes show best where all else is blank.
        self._contents = [Content.of(clean[fold.tuning[0][0]], scale) for fold in folds]

    def respond(self, striped: np.ndarray) -> Response:
        added, tested = changes(striped, self._clean[self._paired]), []

        def response(rows: np.ndarray, filters: np.ndarray) -> Response:
            centre, own = self._clean[rows].mean(0, float), np.isin(self._paired, rows)
            clean, before = ((self._clean[x] - centre) @ filters for x in (rows, self._paired[own]))
            return Response(clean, before, before + added[own] @ filters)

        for fold, content in zip(self._folds, self._contents, strict=True):
            train, held = fold.tuning[0]
            filters = content.filters(added[np.isin(self._paired, train)].mean(0))
            validated = response(held, filters)
            best = validated.d_prime.argmax()
            tested.append(response(fold.test, filters[:, best] / validated.spread[best]))
        return Response(*map(np.concatenate, zip(*tested, strict=True)))


def _climb(respond: Callable[[float], dict[Key, Response]]) -> dict[float, dict[Key, Response]]:
    """Tries fainter stripes while any reader sees them, and stronger until every reader has."""
    ladder: dict[float, dict[Key, Response]] = {}
    seen: set[Key] = set()

    def readers_at(amplitude: float) -> set[Key]:
        ladder[amplitude] = respond(amplitude)
        return {key for key, response in ladder[amplitude].items() if response.d_prime >= 1}

    for amplitude in AMPLITUDES[_FIRST::-1]:
        seen |= (found := readers_at(amplitude))
        if not found:
            break
    for amplitude in AMPLITUDES[_FIRST + 1 :]:
        if seen < set(ladder[AMPLITUDES[_FIRST]]):
            seen |= readers_at(amplitude)
    return ladder


def threshold(ladder: Mapping[float, Response]) -> Score:
    """The amplitude at which d′ first reaches 1, with an interval from resampling images.

    If it does at the faintest amplitude, that is the score, and the interval has no lower end.
    """
    amplitudes = np.array(list(ladder))
    whole = Response(*map(np.column_stack, zip(*ladder.values(), strict=True)))
    if whole.d_prime.max() < 1:
        return Score(None)
    if whole.d_prime[0] >= 1:
        return Score(AMPLITUDES[0], None, AMPLITUDES[0])
    count = len(whole.clean)

    def log_threshold(rows: np.ndarray) -> float:
        pairs = rows[rows >= count] - count
        some = Response(whole.clean[rows[rows < count]], whole.before[pairs], whole.after[pairs])
        return _log_crossing(amplitudes, some.d_prime)

    rows = np.arange(count + len(whole.after))
    return Score(*np.exp([log_threshold(rows), *bootstrap(log_threshold, len(rows))]).tolist())


def _log_crossing(amplitudes: np.ndarray, d_prime: np.ndarray) -> float:
    """Between two amplitudes d′ is taken to be a power of theirs, and past them proportional."""
    first = int(np.argmax(d_prime >= 1))
    if not first:
        end = 0 if d_prime[0] >= 1 else -1
        return float(np.log(amplitudes[end] / max(d_prime[end], 0.1)))
    pair = amplitudes[first - 1 : first + 1]
    below = max(d_prime[first - 1], min(d_prime[first] * (pair[0] / pair[1]) ** _STEEPEST, 0.5))
    return float(np.interp(0, np.log([below, d_prime[first]]), np.log(pair)))
