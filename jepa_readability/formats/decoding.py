"""From image files to pixels of one shape, with their depth and their bands.

Pillow decodes pictures of 8 bits. It would cut deeper colour to 8 bits and drop bands and pages, so
those go to tifffile and imagecodecs.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple, Self

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from jepa_readability.formats.listing import Opener
from jepa_readability.runtime.errors import InputError, blaming, require, warn
from jepa_readability.runtime.options import option

_LONGEST_SIDE = 1024
# None of these runs a program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
# By a TIFF's photometric code: two greys, RGB, a palette, inks and YCbCr.
_PLAIN_SAMPLES = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3}
_PLAIN_COMPRESSIONS = (*range(1, 9), 32773, 32946)  # None, fax, LZW, JPEG, PackBits and Deflate.
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DEEP_GREY = {"I;16": "u2", "I;16B": "u2", "I;16L": "u2", "I": "f4", "F": "f4"}
_MOST_SAMPLED = 64

File = tuple[str, Opener]


class Header(NamedTuple):
    """What a file holds.

    Attributes:
      depth: the type of its values, or `u1` for any picture of up to 8 bits.
      bands: without opacity, if Pillow decodes it.
      exact: whether it needs another library than Pillow.
    """

    height: int
    width: int
    depth: str
    bands: int
    transparent: bool = False
    exact: bool = False

    @property
    def kind(self) -> str:
        """Images of one kind can stand in one array, with no change of their units."""
        is_picture = self.depth == "u1" and self.bands in (1, 3)
        bands = f"{self.bands} band{'s' * (self.bands > 1)} of {np.dtype(self.depth)}"
        return "8-bit grey or colour" if is_picture else bands


def is_image(opener: Opener) -> bool:
    with opener() as file:
        if file.read(4) in _TIFF:
            return True
        try:
            return bool(_open(file))
        except (UnidentifiedImageError, OSError, ValueError):
            return False


def _open(file: IO[bytes]) -> Image.Image:
    file.seek(0)
    return Image.open(file, formats=_FORMATS)


def _reading(name: str) -> contextlib.AbstractContextManager:
    return blaming(f"Can't read the image {name}", "Replace it, or take it out.")


def read_header(name: str, opener: Opener, checks: bool) -> Header:
    with _reading(name), opener() as file:
        if checks and file.read(4) in _TIFF and (header := _tiff_header(name, file)):
            return header
        image = _open(file)
        turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        width, height = image.size[::-1] if turned else image.size
        if checks and image.format != "JPEG" and (header := _deep_header(name, image, file)):
            return header
        bands = 1 if image.mode in ("1", "L", "LA", *_DEEP_GREY) else 3
        return Header(
            height, width, _DEEP_GREY.get(image.mode, "u1"), bands, image.has_transparency_data
        )


def _tiff_header(name: str, file: IO[bytes]) -> Header | None:
    """None for a plain picture, whose palette, inks and rotation Pillow knows."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file, name=name) as tiff:
        first, *others = tiff.series
        page: Any = first.keyframe
        require(
            all(other.keyframe.is_reduced or other.keyframe.is_mask for other in others),  # type: ignore[union-attr]
            f"The image {name} has pages of different shapes. Save each by itself.",
        )
        height, width = page.imagelength, page.imagewidth
        bands = first.size // (height * width)
        is_single = first.size == height * width * page.samplesperpixel
        is_plain = page.samplesperpixel == _PLAIN_SAMPLES.get(page.photometric)
        is_known = page.compression in _PLAIN_COMPRESSIONS and not tiff.is_bigtiff
        if first.dtype.str[1:] in ("u1", "b1") and is_single and is_plain and is_known:
            return None
        depth = "f4" if first.dtype.itemsize >= 4 else first.dtype.str[1:]
        return Header(height, width, depth.replace("b1", "u1"), bands, exact=True)


def _deep_header(name: str, image: Any, file: IO[bytes]) -> Header | None:
    require(
        image.format == "MPO" or not getattr(image, "is_animated", False),
        f"The image {name} has several frames. Save each by itself.",
    )
    if image.mode in _DEEP_GREY:
        return None
    # Only its plan for decoding shows that Pillow is about to cut the depth.
    codec, _, _, arguments = image.tile[0] if image.tile else ("", None, None, None)
    if codec.startswith("ppm") and isinstance(arguments, tuple):
        require(arguments[-1] <= 255, f"The image {name} has deep colour. Save it as PNG or TIFF.")
    if image.format == "JPEG2000" or (image.format == "PNG" and ";16" in str(arguments)):
        pixels = _exact_pixels(name, file)
        height, width, bands = pixels.shape
        if pixels.dtype != np.uint8:
            return Header(height, width, pixels.dtype.str[1:], bands, exact=True)
    return None


def _exact_pixels(name: str, file: IO[bytes]) -> np.ndarray:
    """(height, width, bands). A TIFF's pages are bands too."""
    import imagecodecs
    import tifffile

    file.seek(0)
    start = file.read(4)
    file.seek(0)
    if start in _TIFF:
        with tifffile.TiffFile(file, name=name) as tiff:
            series = tiff.series[0]
            page: Any = series.keyframe
            # Each page is (planes, depth, y, x, samples).
            pixels = series.asarray().reshape(-1, *page.shaped[2:]).transpose(1, 2, 0, 3)
    else:
        decode = imagecodecs.png_decode if start == b"\x89PNG" else imagecodecs.jpeg2k_decode
        pixels = decode(file.read())
    return pixels.reshape(*pixels.shape[:2], -1)


class Decoder(NamedTuple):
    """How a set's files become arrays of one `shape`.

    Attributes:
      ground: the grey that shows through transparent pixels, or None if opacity is a band.
    """

    shape: tuple[int, int, int]
    dtype: np.dtype
    ground: int | None

    @classmethod
    def of(cls, headers: list[Header], files: Iterable[File], most: int, checks: bool) -> Self:
        """`files` are gone through only as far as needed. The shorter side is at `most` so long."""
        kinds = Counter(header.kind for header in headers)
        ground: int | None = 255
        pairs = zip(files, headers, strict=True)
        if checks and len(kinds) > 1:
            (usual, _), *_ = kinds.most_common()
            name, odd = next((name, x.kind) for (name, _), x in pairs if x.kind != usual)
            raise InputError(f"The image {name} is {odd}, but most are {usual}. Save them alike.")
        bands = max(header.bands for header in headers)
        if checks and (count := sum(header.transparent for header in headers)):
            step = -(-count // _MOST_SAMPLED)
            clear = (file for file, header in pairs if header.transparent)
            sample = (file for number, file in enumerate(clear) if not number % step)
            ground = _ground(sample, may_be_band=count == len(headers))
            bands += ground is None
        depths = {header.depth for header in headers}
        dtype = np.dtype("u1") if "u1" in depths else np.result_type(*depths)
        return cls((*_common_size(headers, most, checks), bands), dtype, ground)

    def __call__(self, name: str, opener: Opener, header: Header) -> np.ndarray:
        height, width, _ = self.shape
        with _reading(name), opener() as file:
            if not header.exact:
                return self._picture(name, file)
            pixels = _exact_pixels(name, file)
            if pixels.shape[2] < self.shape[2]:  # Grey among colour.
                pixels = pixels.repeat(self.shape[2], 2)
            if pixels.shape[:2] == (height, width):
                return self._cast(pixels)
            bands = (Image.fromarray(x.astype("f")) for x in pixels.transpose(2, 0, 1))
            return self._cast(_resized(bands, width, height))

    def _picture(self, name: str, file: IO[bytes]) -> np.ndarray:
        height, width, bands = self.shape
        stored = _open(file)
        stored.draft(None, (2 * max(height, width),) * 2)  # A JPEG decodes faster at a small size.
        image = ImageOps.exif_transpose(stored)
        mode = "F" if self.dtype != np.uint8 else ("L", "LA", "RGB", "RGBA")[bands - 1]
        if image.mode in _DEEP_GREY:
            image = Image.fromarray(np.asarray(image, np.float32) / (1 if mode == "F" else 257))
        elif image.has_transparency_data and self.ground is not None:
            ground = Image.new("RGBA", image.size, (self.ground,) * 3)
            image = Image.alpha_composite(ground, image.convert("RGBA"))
        image = image.convert(mode)
        if image.size != (width, height):
            # Band by band, since Pillow would weigh the others by opacity.
            parts = image.split() if self.ground is None else [image]
            return self._cast(_resized(parts, width, height))
        return self._cast(np.asarray(image).reshape(self.shape))

    def _cast(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype.kind == "f" and self.dtype.kind != "f":
            pixels = pixels.clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return pixels.astype(self.dtype, copy=False)


def _resized(parts: Iterable[Image.Image], width: int, height: int) -> np.ndarray:
    """Each is cropped about its centre to those proportions, and then they are stacked as bands."""
    return np.dstack([np.asarray(ImageOps.fit(part, (width, height))) for part in parts])


def _ground(files: Iterator[File], may_be_band: bool) -> int | None:
    """White, unless that would hide what is drawn. Opacity that is mostly partial is a band."""
    brightness, partial = [], []
    for name, opener in files:
        with _reading(name), opener() as file:
            grey, alpha = np.asarray(_open(file).convert("RGBA").convert("LA"), float).T / 255
        partial.append(np.mean((alpha > 0) & (alpha < 1)))
        if alpha.any() and alpha.min() < 1:
            brightness.append(np.average(grey, weights=alpha))
    if may_be_band and np.mean(partial) > 0.5:
        return None
    if max(brightness, default=0) < 0.85:
        return 255
    ground, colour = (128, "grey") if min(brightness) < 0.15 else (0, "black")
    warn(f"Transparent pixels are {colour}, since white would hide what is drawn.")
    return ground


def _common_size(headers: list[Header], most: int, checks: bool) -> tuple[int, int]:
    """The commonest size; or else the usual one, if most have its proportions; or a square."""
    sizes = np.array([header[:2] for header in headers])
    ((size, count),) = Counter(map(tuple, sizes.tolist())).most_common(1)
    if 2 * count <= len(sizes):
        side, aspects = int(np.median(sizes.min(1))), np.log(sizes[:, 0] / sizes[:, 1])
        usual = np.median(aspects)
        is_oblong = checks and np.mean(np.abs(aspects - usual) < np.abs(aspects)) > 0.75
        size = tuple(side * np.exp(np.clip([usual, -usual], 0, None) * is_oblong))
    shrink = min(most / min(size), _LONGEST_SIDE / max(size), 1)
    height, width = (round(side * shrink) for side in size)
    if (sizes != (height, width)).any():
        cut = np.sum(np.abs(np.log(sizes[:, 0] / sizes[:, 1] * width / height)) > 0.1)
        cropped = f", and {cut:,} lose over a tenth to a crop" if cut else ""
        warn(f"Images are resized to {height} × {width}{cropped}. See {option('data.size')}.")
    return height, width
