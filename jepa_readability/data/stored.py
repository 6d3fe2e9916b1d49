"""A `Dataset` as a source: batches of augmented views, and the rows to probe."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jepa_readability.data.augmentation import NO_AUGMENTATION, Augmentation
from jepa_readability.data.dataset import Dataset
from jepa_readability.data.factors import is_known, select
from jepa_readability.data.pixels import (
    Scale,
)
from jepa_readability.data.source import (
    BatchFunction,
    ImageSource,
    ProbeSet,
    Stream,
    Views,
)
from jepa_readability.data.splits import Division
from jepa_readability.data.statistics import Splits
from jepa_readability.runtime.devices import WHOLE, Share
from jepa_readability.runtime.errors import require, require_range
from jepa_readability.runtime.plan import Plan


@dataclasses.dataclass(frozen=True)
class StoredImages(ImageSource):
    """Views are two augmentations of one image, or of two that agree on the factors in `match`.

    Attributes:
      aligned: both views get one crop and flip, as an objective that predicts by position needs.
      single: the second view is the first.
      division: of the rows to probe, in place of the dataset's own.
    """

    data: Dataset
    scale: Scale
    augmentation: Augmentation = NO_AUGMENTATION
    match: tuple[str, ...] = ()
    aligned: bool = False
    single: bool = False
    division: Division | None = None

    croppable = True

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.data.image_shape

    @property
    def pixel_scale(self) -> Scale:
        return self.data.scale

    def pixel_range(self, plan: Plan) -> tuple[float, float]:
        return self.data.usual_span

    @property
    def identity(self) -> Mapping[str, Any]:
        data = self.data
        return {
            "data.digest": data.digest,
            "data.labels": data.labels_digest,
            "data.shape": data.image_shape,
        }

    @property
    def probe_key(self) -> str:
        """Data that are equal may still be grouped differently, which changes intervals."""
        return f"{self.data.digest} {id(self.data)}"

    def batches(self, size: int, plan: Plan) -> BatchFunction:
        images = None if self.stream(size, plan) else self.data.images.whole
        return Partial(functools.partial(self._views, size), images, self._sampler(size))

    def stream(self, size: int, plan: Plan) -> Stream | None:
        store = self.data.images
        fits = store.nbytes <= plan.resident_mb * 2**20
        return None if fits else Stream(self._sampler(size), store)

    def _sampler(self, size: int) -> Partial:
        rows, *groups = training_rows(self.data, self.match)
        require_range("A batch, on these training images,", size, 2, len(rows))
        return Partial(functools.partial(self._rows, size), rows, *groups)

    def _rows(self, size: int, rows: Any, first: Any, count: Any, key: jax.Array) -> jax.Array:
        """(size, 1) rows of the store, or (size, 2) with `match`."""
        turn, pick, partner, _, _ = jax.random.split(key, 5)
        # One row from each arc of a ring that is turned at random: distinct, with no sort.
        bounds = np.arange(size + 1) * len(rows) // size
        at = jax.random.randint(pick, (size,), bounds[:-1], bounds[1:])
        at = (at + jax.random.randint(turn, (), 0, len(rows)))[None] % len(rows)
        if self.match:
            start, members = jnp.asarray(first)[at], jnp.asarray(count)[at]
            other = (at - start + jax.random.randint(partner, at.shape, 1, members)) % members
            at = jnp.concatenate([at, start + other])
        return jnp.asarray(rows)[at.T]

    def _views(
        self,
        size: int,
        images: Any,
        rows: Partial,
        key: jax.Array,
        share: Share = WHOLE,
        fetched: jax.Array | None = None,
    ) -> Views:
        pair = self.scale(self._fetch(images, share.own(rows(key))) if fetched is None else fetched)
        keys = jax.random.split(key, 5)[3:]
        places, tones = (share.own(list(jax.random.split(k, (2, size)))) for k in keys)
        augment = jax.vmap(functools.partial(self.augmentation, scale=self.scale))
        view = augment(places[0], tones[0], pair[:, 0])
        other = view if self.single else augment(places[1 - self.aligned], tones[1], pair[:, -1])
        return share.whole(Views(view, other))

    def _fetch(self, images: Any, index: jax.Array) -> jax.Array:
        if images is not None:
            return jnp.asarray(images)[index]
        # For a batch outside training, such as the audit's, which nothing has read ahead.
        store = self.data.images
        result = jax.ShapeDtypeStruct((*index.shape, *store.shape[1:]), store.dtype)
        return jax.pure_callback(store.__getitem__, result, index, vmap_method="expand_dims")

    def make_probe_set(self, size: int, plan: Plan) -> ProbeSet:
        data = self.data
        division = self.division or data.division
        train, validation, test = division.splits
        if sum(map(len, division.splits)) > size:
            validation = validation[: size // 6]
            room = size - len(validation)
            if not division.own_test:  # The user's own test rows are all scored, and take no room.
                test = test[: size // 6]
                room -= len(test)
            division = division._replace(splits=Splits(train[:room], validation, test))
        return ProbeSet.of_rows(data.images, data.factors, division, data.classes)


def training_rows(data: Dataset, match: tuple[str, ...]) -> tuple[Any, Any, Any]:
    """With `match`, the rows that have a partner, by group, with their group's start and size."""
    rows = data.splits.train
    if not match:
        return rows, None, None
    columns = select("data.match", match, data.factors)
    rows = rows[np.all([is_known(data.factors[name][rows]) for name in columns], 0)]
    table = pd.DataFrame({name: data.factors[name][rows] for name in columns})
    group = table.groupby(columns).ngroup().to_numpy()
    paired = np.flatnonzero(np.bincount(group)[group] > 1)
    require(
        2 * len(paired) >= len(rows),
        f"Only {len(paired):,} of {len(rows):,} training images have a partner with the same "
        f"{', '.join(match)}. Give data.match fewer factors, or ones with fewer values.",
    )
    paired = paired[np.argsort(group[paired], kind="stable")]
    _, first, count = np.unique(group[paired], return_index=True, return_counts=True)
    return rows[paired], *(x.repeat(count).astype(np.int32) for x in (first, count))  # type: ignore[return-value]
