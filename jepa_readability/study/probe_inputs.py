"""What `probe` opens: a saved encoder, and the images that suit it."""

import itertools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jepa_readability.data.dataset import Reading
from jepa_readability.data.pixels import SIDES
from jepa_readability.data.source import ImageSource
from jepa_readability.encoders.candidates import Pixels
from jepa_readability.encoders.saved import SavedEncoder
from jepa_readability.formats.images import holds_image_files
from jepa_readability.models import Encoder
from jepa_readability.runtime.config import flatten, section
from jepa_readability.runtime.errors import (
    list_names,
    require,
    require_choice,
    require_range,
)
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.options import option
from jepa_readability.runtime.user_code import is_custom
from jepa_readability.study.choices import Choices
from jepa_readability.study.encoders import (
    pixels_for,
    preset_encoder,
)
from jepa_readability.study.evaluate import source_of
from jepa_readability.study.inputs import (
    open_data,
)
from jepa_readability.study.presets import PRESETS


def read_saved(
    path: Path, step: int | None, copy: str, trust_code: bool, choices: Choices
) -> SavedEncoder:
    # Weights don't show their number of heads, and a preset's is that of another encoder.
    saved = SavedEncoder.read(path, step, copy, choices.values.get("encoder.heads"))
    choices.require_same(flatten(section(saved.config, "encoder"), "encoder."), str(path))
    require(
        not trust_code or is_custom(saved.config.get("encoder.module")),
        f"{option('trust_code')} has no effect, since {path} has the built-in encoder. "
        "Leave it out.",
    )
    return saved


def require_one_world(saved: Mapping[str, SavedEncoder]) -> None:
    worlds = {name: section(x.config, "world") for name, x in saved.items() if x.step is not None}
    require(
        all(a == b for a, b in itertools.pairwise(worlds.values())),
        f"{list_names(list(worlds))} were trained in different worlds. Probe each by itself.",
    )


class Images(NamedTuple):
    source: ImageSource
    pixels: Pixels
    untrained: Encoder | None = None  # If that is the encoder to probe.


def own_images(
    choices: Choices,
    given: Any,
    kinds: Collection[str],
    preset: str | None,
    saved: SavedEncoder | None,
    image_size: int | None,
) -> Images:
    """Image files are decoded at the size that the encoder can use."""
    path = choices.values.get("data.path")
    if preset is None:
        preset = "images" if not path or holds_image_files(local_path(path)) else "paper"
    require_choice("The preset", preset, tuple(PRESETS))
    size = Reading.size
    if saved and saved.image_shape:
        size = min(saved.image_shape[:2])
    elif set(kinds) - {"raw"} == {"untrained"}:
        size = PRESETS[preset].keys.get("data.size", size)
    elif image_size:
        size = min(max(image_size, size), SIDES[1])
    source = source_of(open_data({"data.size": size} | choices.values, given))
    if "untrained" not in kinds:
        return Images(source, pixels_for(source.image_shape))
    untrained = preset_encoder(preset, source.image_shape, choices.values)
    return Images(source, Pixels(untrained.patch), untrained)


def shower_images(chosen: Any, kinds: Collection[str], compared: bool) -> Images:
    setting = chosen.setting
    if "untrained" in kinds or ("raw" in kinds and not compared):
        setting.check_grid()
    require_range("encoder.patch", patch := setting.config.encoder.patch, 1, 64)
    return Images(chosen.source, Pixels(patch), setting.encoder if "untrained" in kinds else None)
