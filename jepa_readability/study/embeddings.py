"""Finds embeddings, their mask and their factors in a user's files. Any may be an array instead."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jepa_readability.audit.loading import key_for
from jepa_readability.data.arrays import to_numpy
from jepa_readability.data.columns import as_columns, by_step, steps_of
from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.roles import Annotations
from jepa_readability.data.splits import NONE
from jepa_readability.formats.arrays import entry_of
from jepa_readability.formats.reading import (
    MASKS,
    ArrayFile,
    Location,
    columns_in,
    open_arrays,
    split_source,
)
from jepa_readability.formats.saved_rows import GROUP, SPLIT, Record
from jepa_readability.probes.features import FeatureProbe
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import local_path
from jepa_readability.scoring.embeddings import EmbeddingArray
from jepa_readability.scoring.result import Result
from jepa_readability.scoring.score import LONE, inspected, score_embeddings, score_layers
from jepa_readability.study.saved_rows import saved_examples, saved_layer


class GivenRows(NamedTuple):
    """As the user gave them: arrays, or `FILE[:KEY]`."""

    embeddings: Any
    factors: Any
    mask: Any
    join: str | None
    drop_tokens: int
    channel_axis: int | None


class _Matrix(NamedTuple):
    """The embeddings' place in a file."""

    file: ArrayFile
    key: str

    @property
    def rows(self) -> int:
        return self.file.entries[self.file.keys(self.key)[0]].shape[0]


def read_embeddings(saved: GivenRows, choice: FactorChoice) -> tuple[EmbeddingArray, Annotations]:
    embeddings, factors, mask, join, prefix, channel_axis = saved
    if isinstance(embeddings, Location):
        name = str(embeddings)
        matrix, mask = _find_matrix(saved, choice)
        main, count = matrix.file, matrix.rows
    else:
        name = "`embeddings`"
        matrix, main = None, None
        embeddings = to_numpy(name, embeddings)
        require(
            embeddings.ndim > 1,
            f"{name} has the shape {embeddings.shape}. Give a row for each example.",
        )
        count = len(embeddings)

    def paired(source: Location) -> tuple[ArrayFile, str | None]:
        """Another file, with its rows in the embeddings' order, and the key that `source` names."""
        path, key = split_source(source)
        if main and path == main.path:
            return main, key
        file = open_arrays(path, count)
        return file.paired_with(main or ArrayFile(local_path(name), {}), join), key

    mask_place = None
    if isinstance(mask, Location):
        exists = split_source(mask)[0].exists()
        require(exists, f"The mask {mask} is neither a file nor a key of {name}.")
        file, key = paired(mask)
        key = key_for("mask", file) if key is None else key
        mask_place, mask = (file.path, key), file.read(key)

    named = choice.group, choice.split
    beside = main.side_columns(count, named) if main else {}
    if isinstance(factors, Location):
        origin = str(factors)
        file, listed = paired(factors)
        own = f"{file.path}:{matrix.key}" if matrix and file is main else None
        columns = columns_in(file, listed, count, own)
        beside |= file.side_columns(count, named)
        choice = _as_saved(choice, file, columns)
        if mask_place and mask_place[0] == file.path and listed is None:
            columns.pop(mask_place[1], None)
    else:
        origin = "`factors`"
        columns = as_columns(factors, count)
        if main:  # A table of factors may share ids with the file.
            table = ArrayFile(local_path(origin), {k: entry_of(x) for k, x in columns.items()})
            columns = {k: x.read() for k, x in table.paired_with(main, join).entries.items()}

    if matrix:
        targets = {k: x for k, x in columns.items() if not choice.factors or k in choice.factors}
        embeddings = matrix.file.without_columns(matrix.file.copies_of(targets)).read(matrix.key)
    steps = 0 if prefix else steps_of(embeddings.shape, columns)
    checked = EmbeddingArray.of(name, embeddings, mask, prefix, channel_axis, steps)
    if steps:
        columns, beside = by_step(columns, beside, count, steps)
    annotations = Annotations.read(choice, choice.columns(columns, origin), beside, origin)
    return checked, annotations


def _as_saved(choice: FactorChoice, file: ArrayFile, columns: dict) -> FactorChoice:
    """The factors in a file that `probe` saved are read as they were then, unless the user says."""
    if (record := Record.read(file.path)) is None:
        return choice
    for key in record.poolings:
        columns.pop(key, None)
    given = {*choice.classes, *choice.numbers}
    chosen = choice.columns(columns, file.path)
    kinds = {k: x is not None for k, x in record.factors.items() if k in chosen and k not in given}
    return dataclasses.replace(
        choice,
        classes=(*choice.classes, *(name for name in kinds if kinds[name])),
        numbers=(*choice.numbers, *(name for name in kinds if not kinds[name])),
        missing=choice.missing or (NONE,),
    )


def score_given(
    sources: Mapping[str, Any],
    given: GivenRows,
    choice: FactorChoice,
    probe: FeatureProbe,
    max_rows: int | None,
) -> Result:
    """Scores each of the `sources`, by its setting, in the place of `given.embeddings`."""
    first = next(iter(sources.values()))
    path, key = split_source(first) if isinstance(first, Location) else (None, None)
    record = Record.read(path) if path and len(sources) == 1 else None
    keys = {}  # Of the matrices of a saved file, by setting.
    if record and key in (None, *record.poolings):
        keys = {LONE: key} if key else {name: name for name in record.poolings}
        sources = {name: f"{path}:{key}" for name, key in keys.items()}

    read = {k: read_embeddings(given._replace(embeddings=x), choice) for k, x in sources.items()}
    arrays = {name: array for name, (array, _) in read.items()}
    annotations, *others = (annotations for _, annotations in read.values())
    for other in others:
        require(
            all(
                np.array_equal(y, other.factors.get(k, ()), True)
                for k, y in annotations.factors.items()
            ),
            "The embeddings have different rows, or the same in different orders. Save them alike.",
        )
    is_as_saved = not (choice.group or choice.split or max_rows) and probe.reads == "auto"
    if not (record and keys and is_as_saved):
        return score_embeddings(arrays, annotations, probe, max_rows, audits=True)

    own = annotations.columns.keys() <= record.factors.keys()
    # The images have shown all that the saved factors depend on.
    settled = dataclasses.replace(annotations.choice, inspect=not own, group=GROUP if own else "")
    found, _ = inspected(arrays.values(), dataclasses.replace(annotations, choice=settled))
    has_own_split = found.grouping.sides is not None and SPLIT not in found.roles
    if found.grouping.columns.keys() - {GROUP} or has_own_split:
        return score_embeddings(arrays, annotations, probe, max_rows, audits=True)
    examples = saved_examples(record, found)
    layers = (
        (k, saved_layer(record, keys[k], x[:], examples.user_rows)) for k, x in arrays.items()
    )
    return score_layers(layers, examples, probe, audits=True)


def _find_matrix(saved: GivenRows, choice: FactorChoice) -> tuple[_Matrix, Any]:
    """The embeddings, and the mask: as it was given, or as the `FILE:KEY` that it stands for."""
    path, key = split_source(saved.embeddings)
    file, mask = open_arrays(path), saved.mask
    if key is None or not file.has(key):
        file = file.with_sides_joined(
            *file.named_by(x for x in [saved.factors] if isinstance(x, Location))
        )
    if isinstance(mask, str) and file.has(mask):
        mask = f"{path}:{mask}"
    taken = file.named_by(x for x in (saved.factors, mask) if isinstance(x, Location))
    file = file.without_columns(taken | {choice.group, choice.split})
    if key is None:
        key = file.choose(file.matrices({*taken, *MASKS}), "matrix", "embeddings")
    if mask is None and (own := file.mask_of(file.keys(key))):
        mask = f"{path}:{own}"
    file.require_keys(key)
    keys = file.keys(key)
    shape = file.entries[keys[0]].shape
    require(
        len(shape) > 1 or len(keys) > 1,
        f"{saved.embeddings} has the shape {shape}. Give a row for each example.",
    )
    return _Matrix(file, key), mask
