"""Drawing a user's labels in any script, with whichever installed fonts have their characters."""

import functools

from matplotlib import font_manager
from matplotlib.text import Text

_USUAL = "DejaVu Sans"


@functools.cache
def _family(character: str) -> str | None:
    # Matplotlib's own last resort has every character, as a box.
    fonts = (f for f in font_manager.fontManager.ttflist if not f.name.startswith("Last Resort"))
    for font in sorted(fonts, key=lambda f: (f.name != _USUAL, "Sans" not in f.name, f.name)):
        if font_manager.get_font(font.fname).get_char_index(ord(character)):
            return font.name
    return None


def legible(label: str) -> str:
    """A character that no font has is spelt by its code point, as in the LaTeX tables."""
    return "".join(c if c.isascii() or _family(c) else f"[U+{ord(c):04X}]" for c in label)


def set_as_typed(text: Text) -> None:
    """Keeps it from being read as maths, or drawn as boxes."""
    label = legible(text.get_text())
    families = dict.fromkeys([_USUAL, *(_family(c) for c in label if not c.isascii())])
    text.set(text=label, parse_math=False, fontfamily=list(families))
