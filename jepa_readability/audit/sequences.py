"""The audit of a model of sequences: does it know what happens, or only which episode it is in?

A next-step model can win by learning what stays fixed in an episode (Sobal et al., 2022), or by
repeating its input. Its loss is then low, and it retrieves its own episode perfectly.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jepa_readability.audit.full_audit import FORMAT
from jepa_readability.audit.sequence_findings import explain
from jepa_readability.audit.verdict import OF_SEQUENCES, THRESHOLDS, collapse_figures
from jepa_readability.data.arrays import is_binary, to_numpy
from jepa_readability.data.statistics import ALPHA, Score
from jepa_readability.runtime.errors import InputError, require, require_whole
from jepa_readability.runtime.options import option

FEWEST_EPISODES = 8
_MOST_JUDGED = 20_000  # Steps, whose directions are counted.
_ROUNDING = 1e-12  # Of the energy.
_RESAMPLES, _AT_ONCE = 1000, 50
_TIE = 1e-6  # Of the error of copying.

_Result = dict[str, Any]


class NotFiniteError(InputError):
    """A `Monitor` takes it for a run that has diverged."""


def audit_sequences(
    latents: Any,
    predictions: Any = None,
    other_actions: Any = None,
    *,
    mask: Any = None,
    control: Any = None,
    seed: int = 0,
) -> _Result:
    """Audits a world model, or any encoder of sequences. Arrays may be NumPy's, JAX's or PyTorch's.

    Args:
        latents: (episodes, steps, ...), with the width last.
        predictions: of `latents[:, 1:]`, each made from the steps before it.
        other_actions: the same predictions, made under another episode's actions.
        mask: (episodes, steps), 1 for a real step and 0 for padding.
        control: (episodes, steps, ...), such as the inputs or the latents before training. It shows
            whether the data themselves change slowly.
        seed: of the bootstrap.

    Returns:
        Plain values, which `describe` words. `verdict` is `collapsed`, `copying`, `unmatched`,
        `informative`, or without predictions `undecided`, and `collapse` lists the kinds.
        `within_share` is the share of the variance within episodes. `skill` is 1 − the predictions'
        squared error over that of copying the last latent, and `skill_over_mean` the same for
        guessing a mean. `action_ratio` is the error under other actions over their own, which
        decides `uses_actions`. Those three have a `_low` and a `_high` from resampling episodes.

    Raises:
        InputError: for arrays that can't be audited.

    Examples:
      >>> moves = np.random.default_rng(0).normal(size=(64, 10, 8))
      >>> latents = moves.cumsum(1)
      >>> jr.audit.audit_sequences(latents, latents[:, :-1] + 0.9 * moves[:, 1:])["verdict"]
      'informative'
      >>> jr.audit.audit_sequences(latents, latents[:, :-1])["verdict"]
      'copying'
    """
    require_whole(option("seed"), seed, 0, 2**32)
    z = _sequences("latents", latents)
    require(z.shape[-1] > 1, f"latents is {z.shape}. Give a width of 2 or more, as the last axis.")
    real = _real(mask, z.shape[:2])
    _require_finite("latents", z, real)
    require(
        predictions is not None or other_actions is None,
        f"{option('other_actions')} is compared with {option('predictions')}. Give those too.",
    )
    pairs = real[:, 1:] & real[:, :-1]
    episodes = int(pairs.any(1).sum())
    require(
        episodes >= FEWEST_EPISODES,
        f"Only {episodes} episodes have two steps in a row, and an audit needs {FEWEST_EPISODES}. "
        "Cut long ones into several.",
    )

    shares = _Shares.of(z, real)
    result: _Result = {"format": FORMAT, "episodes": episodes, "steps": int(real.sum())}
    result |= {"within_share": shares.within_episodes, "step_share": shares.between_steps}
    result["spread"] = shares.spread
    result["control_within_share"] = None if control is None else _control_share(control, real)

    skill = over_mean = ratio = Score(None)
    if predictions is not None:
        guesses = _guesses("predictions", predictions, z, pairs)
        own = other = _errors(guesses, z, pairs)
        if other_actions is not None:
            other = _errors(_guesses("other_actions", other_actions, z, pairs), z, pairs)
        copying, of_a_mean = (
            _errors(z[:, :-1], z, pairs),
            _errors_of_a_mean(guesses, z, real, shares),
        )
        tie = _TIE * copying  # So that two perfect guesses are as good as each other.
        *shortfalls, of_actions = _ratios(
            np.array([own, own + tie, other]),
            np.array([copying, of_a_mean + tie, own.clip(_ROUNDING * other)]),
            seed,
        )
        skill, over_mean = map(_skill, shortfalls)
        ratio = Score(None) if other_actions is None else of_actions
    for name, score in (("skill", skill), ("skill_over_mean", over_mean), ("action_ratio", ratio)):
        result |= dict(zip((name, f"{name}_low", f"{name}_high"), score, strict=True))
    result["uses_actions"] = (
        None if other_actions is None else (ratio.low or 0) > 1 + OF_SEQUENCES.gain
    )

    figures = collapse_figures(_some_steps(z, real, seed))
    for key in ("directions", "possible_directions", "standardised_rank", "dc_ratio"):
        result[key] = figures[key]
    result["few_directions"] = "dimensional" in figures["collapse"]
    present = {
        "complete": shares.within_episodes is None,
        # A simple world has few directions, so with predictions it is their skill that counts.
        "dimensional": result["few_directions"] and predictions is None,
        "category": (shares.between_steps or 0) > THRESHOLDS.variance,
        "instance": shares.is_one_point_each and (skill.low or 0) <= OF_SEQUENCES.slow_skill,
    }
    result["collapse"] = [kind for kind in present if present[kind]]
    if result["collapse"]:
        result["verdict"] = "collapsed"
    elif predictions is None:
        result["verdict"] = "undecided"
    elif (skill.low or 0) <= OF_SEQUENCES.gain:
        result["verdict"] = "copying"
    else:
        beats_mean = (over_mean.low or 0) > OF_SEQUENCES.gain
        result["verdict"] = "informative" if beats_mean else "unmatched"
    return result | explain(result)


def _sequences(name: str, given: Any) -> np.ndarray:
    require(
        not (isinstance(given, list | tuple) and given and hasattr(given[0], "ndim")),
        f"{name} is a list of arrays, which could be episodes or steps. Stack them as (episodes, "
        "steps, width).",
    )
    array = to_numpy(name, given)
    require(
        array.ndim >= 3 and array.size and np.can_cast(array.dtype, np.float64),
        f"{name} is {array.dtype} {array.shape}. Give numbers of (episodes, steps, width).",
    )
    return array


def _real(mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    real = np.ones(shape, bool) if mask is None else to_numpy("mask", mask)
    require(
        real.shape == shape and is_binary(real),
        f"mask has the shape {real.shape}. Give {shape}, with 1 for a real step and 0 for padding.",
    )
    return real.astype(bool)


def _by_episode(x: np.ndarray, kept: np.ndarray) -> Iterator[np.ndarray]:
    """Each one's kept steps, flat and in float64. One at a time keeps the memory small."""
    for steps, own in zip(x, kept, strict=True):
        yield (steps if own.all() else steps[own]).reshape(-1, steps[0].size).astype(float)


def _require_finite(name: str, x: np.ndarray, kept: np.ndarray) -> None:
    for episode, steps in enumerate(_by_episode(x, kept)):
        if not np.isfinite(steps).all():
            raise NotFiniteError(
                f"Episode {episode} of {name} holds NaN or infinity. Look for a diverged run, or "
                f"give {option('mask')} if that is padding."
            )


def _guesses(name: str, given: Any, z: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    array, wanted = _sequences(name, given), z[:, 1:].shape
    require(
        array.shape == wanted,
        f"{name} has the shape {array.shape}, but those of latents[:, 1:] have {wanted}. Give one "
        "for each step but the first.",
    )
    _require_finite(name, array, pairs)
    return array


class _Shares(NamedTuple):
    """Of the variance, or None if there is none."""

    within_episodes: float | None
    between_steps: float | None
    mean: np.ndarray
    by_step: np.ndarray  # The sum of each step's deviations from that mean.
    spread: float  # The root mean square of the latents' deviations from their mean.

    @classmethod
    def of(cls, z: np.ndarray, real: np.ndarray) -> "_Shares":
        mean = sum(steps.sum(0) for steps in _by_episode(z, real)) / real.sum()
        by_step = np.zeros((z.shape[1], z[0, 0].size))
        total = within = 0.0
        for steps, own in zip(_by_episode(z, real), real, strict=True):
            by_step[own] += (centred := steps - mean)
            total += _squares(centred)
            within += _squares(steps - steps.mean(0)) if len(steps) else 0
        spread = float(np.sqrt(total / real.sum() / by_step.shape[1]))
        if total <= _ROUNDING * real.sum() * np.square(mean).sum():
            return cls(None, None, mean, by_step, spread)
        between = np.square(by_step).sum(1) @ (1 / real.sum(0).clip(1))
        return cls(float(within / total), float(between / total), mean, by_step, spread)

    @property
    def is_one_point_each(self) -> bool:
        return (
            self.within_episodes is not None and self.within_episodes < THRESHOLDS.within_instances
        )


def _control_share(control: Any, real: np.ndarray) -> float | None:
    array = _sequences("control", control)
    require(
        array.shape[:2] == real.shape, f"control is {array.shape}, but needs {real.shape} first."
    )
    _require_finite("control", array, real)
    return _Shares.of(array, real).within_episodes


def _errors(guesses: np.ndarray, z: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The summed squares of each episode that has any."""
    both = zip(_by_episode(guesses, pairs), _by_episode(z[:, 1:], pairs), strict=True)
    return np.array([_squares(guess - truth) for guess, truth in both if len(truth)])


def _errors_of_a_mean(
    guesses: np.ndarray, z: np.ndarray, real: np.ndarray, shares: _Shares
) -> np.ndarray:
    """As `_errors`, for the best of some means, which beat copying and yet know no dynamics.

    They are the mean of all steps and that of the episode so far, each also with the mean course of
    the other episodes. Predictions that hardly move within an episode count as its mean too.
    """
    errors, moves = [], np.zeros(2)
    others = 1 / (np.count_nonzero(real, 0) - 1).clip(1)[:, None]
    course = shares.by_step * others
    pairs = real[:, 1:] & real[:, :-1]
    for steps, guess, own in zip(
        _by_episode(z, real), _by_episode(guesses, pairs), real, strict=True
    ):
        if not len(guess):
            continue
        follows = np.flatnonzero(np.diff(np.flatnonzero(own)) == 1)
        shrink = 1 / (follows[:, None] + 1)
        centred, row = steps - shares.mean, []
        for x in (centred, centred * (1 + others[own]) - course[own]):
            then = x[1:][follows]
            row += [_squares(then), _squares(then - x.cumsum(0)[follows] * shrink)]
        truth, middle = steps[1:][follows], guess.mean(0)
        errors.append([*row, _squares(truth - middle)])
        moves += _squares(guess - middle), _squares(truth - truth.mean(0))
    is_still = moves[0] < OF_SEQUENCES.gain * moves[1]
    return min(np.transpose(errors)[: None if is_still else -1], key=np.sum)


def _squares(x: np.ndarray) -> float:
    return float(np.vdot(x, x))


def _skill(ratio: Score) -> Score:
    return ratio if ratio.score is None else Score(*(1 - np.array(ratio)[[0, 2, 1]]).tolist())


def _ratios(tops: np.ndarray, bottoms: np.ndarray, seed: int) -> list[Score]:
    """Of the sums of (ratios, episodes), with intervals from resampling episodes."""
    defined = np.count_nonzero(bottoms, 1) > 0
    both = np.stack([tops, np.where(defined[:, None], bottoms, 1)])

    count, rng = tops.shape[1], np.random.default_rng(seed)

    def ratios(weights: np.ndarray) -> np.ndarray:
        above, below = both @ weights.T
        return above / np.where(below, below, np.nan)

    def resampled() -> np.ndarray:
        """How often each episode is drawn. One resample at a time would take most of an update."""
        drawn = rng.integers(count, size=(_AT_ONCE, count)) + count * np.arange(_AT_ONCE)[:, None]
        return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)

    draws = np.hstack([ratios(resampled()) for _ in range(_RESAMPLES // _AT_ONCE)])
    ends = np.nanquantile(draws, [ALPHA / 2, 1 - ALPHA / 2], axis=1)
    found = np.column_stack([ratios(np.ones(count)), *ends])
    return [Score(*x) if ok else Score(None) for x, ok in zip(found.tolist(), defined, strict=True)]


def _some_steps(z: np.ndarray, real: np.ndarray, seed: int) -> np.ndarray:
    """(steps, width), with any tokens averaged."""
    kept = np.zeros(real.shape, bool)
    kept.flat[np.random.default_rng(seed).permutation(np.flatnonzero(real))[:_MOST_JUDGED]] = True
    shape = (-1, z[0, 0].size // z.shape[-1], z.shape[-1])
    return np.concatenate([steps.reshape(shape).mean(1) for steps in _by_episode(z, kept)])
