"""From a user's labels to the factors that probes read: one number or one class per example."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping

import ml_dtypes
import numpy as np

from jepa_readability.runtime.errors import list_names, require, warn

MOST_FACTORS = 256
MOST_CLASSES = 1000

Factors = dict[str, np.ndarray]  # Floats are numbers, and integers from 0 are classes.


def is_class(values: np.ndarray) -> bool:
    return values.dtype.kind != "f"


def names_column(name: str, column: str) -> bool:
    """Whether `name` is that of `column`, or of the array that it is a part of."""
    array, _, index = column.rpartition("_")
    return name == column or (name == array and index.isdecimal()) or column.startswith(f"{name}.")


def select(key: str, names: Iterable[str], columns: Collection[str]) -> list[str]:
    """The columns that the config key `key` names."""
    chosen = []
    for name in names:
        matches = [name] if name in columns else [c for c in columns if names_column(name, c)]
        require(matches, f"{key} names {name!r}, but there are only {list_names(list(columns))}.")
        chosen += matches
    return list(dict.fromkeys(chosen))


def columns_of(name: str, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each column of `array`, under the name that it has as a factor."""
    if array.dtype == ml_dtypes.bfloat16:
        array = array.astype(np.float32)
    if array.dtype.names:
        for field in array.dtype.names:
            yield from columns_of(f"{name}.{field}", array[field])
        return
    table = array.reshape(len(array), -1)
    for i, column in enumerate(table.T):
        yield (name if table.shape[1] == 1 else f"{name}_{i}"), column


@dataclasses.dataclass(frozen=True)
class FactorChoice:
    """Which arrays or columns are factors (by default all), and which go against their type."""

    factors: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()

    def read(
        self, arrays: Mapping[str, np.ndarray], origin: object, quiet: bool = False
    ) -> Factors:
        """Each column of `arrays` (examples, ...) as a factor, named `KEY` or `KEY_i` from 0.

        Floats are numbers; integers, booleans and strings are classes. A factor that is constant,
        or has nearly as many classes as examples, is left out with a note.
        """
        pairs = [pair for name, array in arrays.items() for pair in columns_of(name, array)]
        columns = dict(pairs)
        require(len(columns) == len(pairs), f"Two factors of {origin} have one name. Rename one.")
        chosen = select("data.factors", self.factors, columns) or list(columns)
        require(
            len(chosen) <= MOST_FACTORS,
            f"{origin} has {len(chosen):,} factors, and the limit is {MOST_FACTORS}. Choose among "
            f"{list_names(list(arrays))} with --config.data.factors.",
        )
        classes, numbers = (
            select(f"data.{k}", getattr(self, k), chosen) for k in ("classes", "numbers")
        )
        require(not set(classes) & set(numbers), "data.classes and data.numbers overlap.")
        factors, notes, binary = {}, [], []
        for name in chosen:
            values = columns[name]
            kinds, what = "biuf" if name in numbers else "biufSU", f"The factor {name} of {origin}"
            require(values.dtype.kind in kinds, f"{what} is of type {values.dtype}, not numbers.")
            if values.dtype.kind == "f":
                finite = np.isfinite(values)
                require(
                    finite.all(), f"{what} is NaN or infinite in row {finite.argmin()}. Fix it."
                )
            levels, codes = np.unique(values, return_inverse=True)
            number = name in numbers or (values.dtype.kind == "f" and name not in classes)
            if len(levels) == 1:
                notes.append(f"{what} is constant, and is left out.")
            elif not number and len(levels) > min(MOST_CLASSES, len(values) / 2):
                many = f"{what} has {len(levels):,} classes, too many to probe"
                remedy = "If it is a quantity, name it in --config.data.numbers."
                require(name not in (*self.factors, *classes), f"{many}. {remedy}")
                notes.append(f"{many}, and is left out. {remedy}")
            else:
                factors[name] = values.astype(np.float64) if number else codes
                if number and name not in numbers and levels.tolist() == [0, 1]:
                    binary.append(name)
        if binary:
            notes.append(
                f"Floats are scored as numbers, but {origin} holds only 0 and 1 in "
                f"{list_names(binary)}. For accuracy, name them in --config.data.classes."
            )
        require(factors, " ".join([f"{origin} has no factor to probe.", *notes[:1]]))
        if not quiet:
            warn(*notes)
        return factors
