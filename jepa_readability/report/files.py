"""A report's files: tables as LaTeX for booktabs alone, beside files that may be other people's."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import read_json, write_bytes, write_json

_GREEK = dict(
    zip(
        "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ",
        "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma "  # noqa: SIM905
        "tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega".split(),
        strict=True,
    )
)
_MATHS = {"×": "times", "±": "pm", "≥": "geq", "≤": "leq", "≈": "approx", "→": "to", "·": "cdot"}
_MATHS |= {"µ": "mu", "∞": "infty"}
_WORDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater"}
_WORDS |= {"|": "bar", "…": "ellipsis"}
_CHARACTERS = {
    **{c: f"\\{c}" for c in "&%#_{}"},
    **{"$": r"$\$$", "°": r"$^\circ$", "`": r"\`{}"},  # As text, these may bring a Type 3 font.
    **{c: f"{{{c}}}" for c in "[*"},  # After a row's end, these would start its argument.
    **{c: f"\\text{word}{{}}" for c, word in _WORDS.items()},
    **{c: f"$\\{name}$" for c, name in (_GREEK | _MATHS).items()},
    **{c: f"\\textsubscript{{{i}}}" for i, c in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{c: f"\\textsuperscript{{{i}}}" for i, c in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    **{"−": "$-$", "–": "--", "—": "---", "“": "``", "”": "''", "‘": "`", "’": "'", '"': "''"},
    **{"ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "æ": r"\ae{}", "ł": r"\l{}", "Ł": r"\L{}"},
}
# Combining marks, and the command for each.
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0308\u030a\u030c\u0327", "`'^~=\"rvc", strict=True)
)
_NUMBER = re.compile(r"[-+]?[\d,.]+(e[-+]\d+)?%?|-?")
_RECORD = ".written.json"


def _character(c: str) -> str:
    if c in _CHARACTERS:
        return _CHARACTERS[c]
    if " " <= c <= "~":
        return c
    letter, *marks = list(unicodedata.normalize("NFD", c))
    if letter.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(c):04X}]"


def escape(text: str) -> str:
    """ASCII that prints as `text`. A character that pdflatex lacks prints as its code point."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    text = re.sub(r"(?<![^ (\[])-(?=\d)", "−", text)
    return "".join("-{}" if text.startswith("--", i) else _character(c) for i, c in enumerate(text))


def tabular(frame: pd.DataFrame) -> str:
    """A `tabular` with booktabs' rules, and with columns of plain numbers set right."""
    rows = [[str(cell) for cell in row] for row in frame.itertuples(index=False)]
    columns = zip(*rows, strict=True)
    align = "".join("r" if all(map(_NUMBER.fullmatch, cells)) else "l" for cells in columns)
    head, *body = (" & ".join(map(escape, r)) + r" \\" for r in (map(str, frame.columns), *rows))
    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{align}}}", r"\toprule"]
    return "\n".join([*lines, head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def write_own(folder: Path, files: Mapping[str, bytes], remedy: str) -> None:
    """Puts `files`, by relative path, in place of those that the last call wrote to `folder`.

    A file counts as ours only while it is as we wrote it. If any other is in the way, nothing is
    written.
    """
    record = folder / _RECORD
    known = (
        read_json(record, "Delete it, with the files beside it.", list) if record.exists() else []
    )
    ours = {
        name
        for name, digest in known
        if (folder / name).is_file() and _digest((folder / name).read_bytes()) == digest
    }
    taken = [name for name in files if name not in ours and os.path.lexists(folder / name)]
    homes = dict.fromkeys(home for name in files for home in Path(name).parents)
    blocked = [folder / home for home in homes if (folder / home).is_file()]
    require(not blocked, f"{', '.join(map(str, blocked))} is a file, not a folder. {remedy}")
    require(
        not taken,
        f"{folder} has someone else's or an edited {', '.join(taken[:3])}, which a report would "
        f"write over. {remedy}",
    )
    if not (files or known):
        return
    new = [[name, _digest(data)] for name, data in files.items()]
    write_json(record, known + new)  # Both, in case this is cut short.
    for name, data in files.items():
        write_bytes(folder / name, data)
    for name in ours - files.keys():
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).unlink()
    write_json(record, new)
