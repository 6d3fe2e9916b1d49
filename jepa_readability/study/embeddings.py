"""Finds embeddings, their mask and their factors in a user's files. Any may be an array instead."""

import functools
from typing import Any, NamedTuple

from jepa_readability.audit.loading import key_for
from jepa_readability.data.arrays import to_numpy
from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.roles import Annotations, as_columns
from jepa_readability.formats.arrays import entry_of
from jepa_readability.formats.reading import (
    MASKS,
    ArrayFile,
    Location,
    columns_in,
    open_arrays,
    split_source,
)
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import local_path
from jepa_readability.scoring.embeddings import EmbeddingArray


class SavedRows(NamedTuple):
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


def read_embeddings(saved: SavedRows, choice: FactorChoice) -> tuple[EmbeddingArray, Annotations]:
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
        return open_arrays(path, count).paired_with(
            main or ArrayFile(local_path(name), {}), join
        ), key

    mask_place = None
    if isinstance(mask, Location):
        exists = split_source(mask)[0].exists()
        require(exists, f"The mask {mask} is neither a file nor a key of {name}.")
        file, key = paired(mask)
        key = key_for("mask", file) if key is None else key
        mask_place, mask = (file.path, key), file.read(key)

    needed = functools.partial(Annotations.needs, choice)
    beside = main.columns(needed, count) if main else {}
    if isinstance(factors, Location):
        origin = str(factors)
        file, listed = paired(factors)
        own = f"{file.path}:{matrix.key}" if matrix and file is main else None
        columns = columns_in(file, listed, count, own)
        beside |= file.columns(needed, count)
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
    checked = EmbeddingArray.of(name, embeddings, mask, prefix, channel_axis)
    annotations = Annotations.read(choice, choice.columns(columns, origin), beside, origin)
    require(annotations.factors, f"{origin} has no factor to probe: only constants, ids or groups.")
    return checked, annotations


def _find_matrix(saved: SavedRows, choice: FactorChoice) -> tuple[_Matrix, Any]:
    """The embeddings, and the mask: as it was given, or as the `FILE:KEY` that it stands for."""
    path, key = split_source(saved.embeddings)
    file, mask = open_arrays(path), saved.mask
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
