"""Keeps the images that an encoder was trained on out of the rows that test it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jepa_readability.data.dataset import Dataset
from jepa_readability.data.pixels import Scale
from jepa_readability.data.splits import FEWEST_GROUPS, Division
from jepa_readability.data.statistics import Splits
from jepa_readability.runtime.errors import require, warn
from jepa_readability.runtime.options import option


class Exposure(NamedTuple):
    """What is known of an encoder's training images. With nothing known, they are a study's.

    Attributes:
      hashes: of each of them, if its run recorded those.
      digests: of its dataset, and of that one's splits and labels.
      scale: of its training images.
    """

    hashes: np.ndarray | None = None
    digests: tuple[str, str | None] | None = None
    scale: Scale | None = None

    def seen(self, data: Dataset) -> np.ndarray:
        """Which of these images it may have been trained on."""
        if self.hashes is not None:
            return np.isin(data.hashes, self.hashes)
        if self.digests and self.scale and not data.division.own_test:
            is_same = self.digests in ((data.digest, data.labels_digest), (data.digest, None))
            gaps = np.abs(np.subtract(self.scale.sized(len(data.scale.std)), data.scale))
            is_close = (gaps / data.scale.std).max() < 0.15
            require(
                is_same or not is_close,
                "These images are much like those that the encoder was trained on, but not the "
                "same set, and its run doesn't say which those were. Repeat its `run` on the "
                f"original data, which records them, or give {option('data.split')}.",
            )
        return np.isin(np.arange(len(data)), data.splits.train)


def unseen_division(data: Dataset, exposures: Sequence[Exposure]) -> Division | None:
    """The rows divided so that none of these encoders met a test row, or None if it met no row."""
    seen = np.any([np.zeros(len(data), bool), *(each.seen(data) for each in exposures)], 0)
    if not seen.any():
        return None
    division = data.division
    train, validation, test = division.splits
    if not seen[test].any():
        return division

    if division.own_test:
        test = test[~seen[test]]
        enough = len(test) > 0
    else:
        rows = np.concatenate(division.splits)
        is_met = np.isin(division.groups[rows], division.groups[seen])
        train, fresh = rows[is_met], rows[~is_met]
        codes = np.unique(division.groups[fresh], return_inverse=True)[1]
        validation, test = fresh[codes % 2 == 1], fresh[codes % 2 == 0]
        enough = len(fresh) > 0 and 3 * (codes.max() + 1) >= FEWEST_GROUPS
    require(
        enough, "The encoder was trained on nearly all the images that could test it. Add others."
    )
    warn(f"The encoder was trained on some of these images, so {len(test):,} others test it.")
    return division._replace(splits=Splits(train, validation, test))
