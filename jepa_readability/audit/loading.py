"""Finding the audit's arrays in a user's files."""

from pathlib import Path
from typing import Any

import numpy as np

from jepa_readability.audit.inputs import check_size, is_finite, read_names
from jepa_readability.audit.linalg import spans
from jepa_readability.data.dependence import Search
from jepa_readability.data.roles import declared_groups, is_declared_id
from jepa_readability.data.sides import split_column
from jepa_readability.data.sketches import SKETCH_WIDTH, Sketcher
from jepa_readability.data.splits import NONE, linked
from jepa_readability.formats.arrays import UNNAMED
from jepa_readability.formats.names import SIDES
from jepa_readability.formats.reading import (
    MASKS,
    ArrayFile,
    Location,
    open_arrays,
    read_matrix,
    split_source,
)
from jepa_readability.runtime.errors import InputError, list_names, require, require_choice, warn
from jepa_readability.runtime.options import option

_PAIR = ("query", "candidate")
_NAMES = ("category", "instance", "label", "group", "subject", "split")
_FOUND = ("subject", "split")  # Found among the other columns, as `probe` finds them.
ROLES = (*_PAIR, *_NAMES, "reference", "context", "mask")


def load(
    file: Location | None = None,
    *,
    control: Location | None = None,
    join: str | None = None,
    **sources: Location | None,
) -> dict[str, Any]:
    """The arguments of `audit`, from files of any supported format or folders of shards.

    Args:
        file: holds arrays named as those arguments are, or one plausible matrix. `FILE:KEY`
            chooses a matrix.
        control: a file with the frozen inputs' `query` and `candidate`, or one matrix's source.
        join: the column of ids that pairs the files' rows, or `position`. By default any ids that
            they share.
        **sources: for any other argument, a key of `file`, a file of its own, or `FILE:KEY`. The
            `subject` is by default a repeated id or a column such as `patient`, and the `split`
            a column of train, val and test. `none` turns either off.

    Returns:
        Arrays by the name of their argument, for `audit(**load(file))`.

    Examples:
      >>> z = np.random.default_rng(0).normal(size=(200, 16))
      >>> np.savez("pair.npz", query=z, candidate=z + 1)
      >>> sorted(jr.audit.load("pair.npz"))
      ['candidate', 'query']
    """
    for role in sources:
        require_choice("A source's name", role, ROLES)
    given = {role: str(source) for role, source in sources.items() if source is not None}
    turned_off = {role for role in _FOUND if given.get(role) == NONE}
    given = {role: source for role, source in given.items() if role not in turned_off}
    if control is not None:
        given["control"] = str(control)
    arrays: dict[str, Any] = {}
    names = [source for role, source in given.items() if role in (*_NAMES, "mask")]
    main, own_label = None, None
    opened: dict[Path, ArrayFile] = {}
    if file:
        path, key = split_source(file)
        main = open_arrays(path)
        if key is None or not main.has(key):
            main = main.with_sides_joined(*given.values(), *main.named_by(given.values()))
        keys = {name for source in names if main.has(source) for name in main.keys(source)}
        main = opened[path] = main.without_columns(keys | main.named_by(names))
        own = _own_keys(main, key, given)
        own_label = own.pop("label", None)
        arrays = {role: _read(main, role, key) for role, key in own.items()}

    def read(role: str, source: str) -> Any:
        if main and main.has(source):
            return _read(main, role, source)
        path, key = split_source(source)
        if main and list(main.entries) != [UNNAMED]:
            require(
                path.exists(),
                f"{source} is neither a file nor a key of {file}, which holds {main.listing()}."
                f"{main.advice()}",
            )
        if path not in opened:
            rows = next((len(arrays[r]) for r in _PAIR if np.ndim(arrays.get(r, 0)) > 1), None)
            saved = open_arrays(path, rows)
            saved = saved.paired_with(next(iter(opened.values()), saved), join)
            embeds = role not in (*_NAMES, "mask")
            opened[path] = saved.without_columns(saved.named_by(names)) if embeds else saved
        saved = opened[path]
        if key is None and role == "control" and set(_PAIR) <= saved.entries.keys():
            return tuple(map(saved.read, _PAIR))
        return _read(saved, role, key_for(role, saved) if key is None else key)

    for role in sorted(given, key=lambda role: role not in _PAIR):
        arrays[role] = read(role, given[role])
    if main and own_label:
        try:
            shape = next(arrays[role].shape for role in reversed(_PAIR) if role in arrays)
            arrays["label"] = _fitting(main.read(own_label), shape)
        except InputError as error:  # Nobody asked for it, so it stops nothing.
            warn(f"Not used from {main.path}: {own_label}. {error}")
    if "label" not in arrays:
        return arrays
    copies = main.copies_of({_label_name(given): arrays["label"]}) if main else None
    if main and copies:
        arrays |= {r: main.without_columns(copies).read(own[r]) for r in _PAIR if r in own}
    rows = len(arrays["label"])
    beside = {k: x for saved in opened.values() for k, x in saved.side_columns(rows).items()}
    beside = {k: x for k, x in beside.items() if not np.array_equal(x, arrays["label"])}
    if "subject" in turned_off:
        arrays["subject"] = np.arange(rows)
    elif "subject" not in arrays:
        arrays |= _subject(beside, arrays)
    if "split" not in {*arrays, *turned_off}:
        _, sides = split_column("", beside, file or "the labels", key="split")
        arrays |= {} if sides is None else {"split": np.array([*SIDES, ""])[sides]}
    return arrays


def load_sequences(file: Location, **sources: Location | None) -> dict[str, np.ndarray]:
    """The arguments of `audit_sequences`. `file` and the `sources` are as in `load`."""
    path, key = split_source(file)
    main, arrays = open_arrays(path), {}
    for role, source in sources.items():
        if source is not None:
            arrays[role] = main.read(str(source)) if main.has(str(source)) else read_matrix(source)
        elif role in main.entries and role != key:
            arrays[role] = main.read(role)
    used = {*sources, *map(str, sources.values())}
    if key is None:
        key = "latents" if main.has("latents") else main.choose(main.matrices(used), "latents")
    if unused := main.names(without={key, *used}):
        warn(f"Not used from {path}: {main.listing(unused)}.")
    return {"latents": main.read(key), **arrays}


def _read(saved: ArrayFile, role: str, key: str) -> np.ndarray:
    """Embeddings past the limits are refused from their shape."""
    if role in _PAIR and key in saved.entries and len(shape := saved.entries[key].shape) == 2:
        check_size(f"{key or 'The matrix'} in {saved.path}", shape)
    return saved.read(key)


def _label_name(given: dict[str, str]) -> str:
    source = given.get("label", "label")
    return split_source(source)[1] or source


def _subject(beside: dict[str, np.ndarray], arrays: dict[str, Any]) -> dict[str, np.ndarray]:
    """The groups that the files' other columns show, if any. One that is in doubt is taken."""
    label, matrix = arrays["label"], np.asarray(arrays.get("candidate", arrays.get("query")))
    columns = declared_groups(beside)
    is_plain = label.ndim == 1 and matrix.ndim == 2 and len(matrix) == len(label)
    others = {k: x for k, x in beside.items() if k not in (*columns, *_NAMES)}
    if others and is_plain and matrix.dtype.kind in "fiu" and is_finite(matrix):
        sketcher = Sketcher(SKETCH_WIDTH)
        for span in spans(len(matrix)):
            sketcher.add(matrix[span])
        factors = {"label": np.unique(label, return_inverse=True)[1]}
        groups = linked([np.arange(len(label)), *columns.values()])
        columns |= Search([sketcher.sketch()], factors, groups).leaking(others)
    if not columns:
        return {}
    warn(
        f"Rows with the same {list_names(list(columns))} stay on one side of the probe's split. "
        f"{option('subject')} names another column, or {NONE}."
    )
    return {"subject": linked(list(columns.values()))}


def _splits_in(saved: ArrayFile) -> list[str]:
    lengths = {entry.shape[0] for entry in saved.entries.values() if len(entry.shape) == 1}
    return [
        name for rows in lengths for name in split_column(NONE, saved.side_columns(rows), "")[0]
    ]


def _fitting(label: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`label`, if it suits embeddings of this shape with their channels on some axis."""
    errors = []
    for axis in range(len(shape) - 1, 0, -1):
        try:
            read_names("label", label, shape[:axis] + shape[axis + 1 :], None)
        except InputError as error:
            errors.append(error)
        else:
            return label
    if errors:
        raise errors[0]
    return label


def _own_keys(saved: ArrayFile, key: str | None, given: dict[str, str]) -> dict[str, str]:
    """The keys of the main file, by role, that no flag has to name."""
    chosen = {name for source in given.values() if saved.has(source) for name in saved.keys(source)}
    # A source may also name this file again, as FILE:KEY.
    again = saved.named_by(given.values())
    own = {role: role for role in ROLES if role in saved.entries and role not in (*given, *chosen)}
    # A table's `query` or `context` may be the text that was embedded.
    own = {r: r for r in own if r in _NAMES or saved.entries[r].dtype.kind != "U"}
    free = [role for role in _PAIR if role not in given]
    if key is not None or list(saved.entries) == [UNNAMED]:
        require(free, f"Both query and candidate are given, so {saved.path} has no use. Omit it.")
        own = {role: name for role, name in own.items() if role not in _PAIR and name != key}
        own[free[0]] = key or UNNAMED
    elif missing := [role for role in free if role not in own]:
        spare = saved.matrices(without={*own, *chosen, *again, *MASKS})
        # Beside a matrix from elsewhere, a file may be there for its labels alone.
        for_labels = len(free) == 1 and (own or chosen or again) and spare != [UNNAMED]
        if len(spare) == 1 and missing == free and not for_labels:
            own[free[0]] = saved.choose(spare, "embeddings")
        else:
            # Beside a spare matrix, a lone one may be half of a pair with other names.
            require(
                len(missing) == 1 and (not spare or len(free) == 1),
                f"{saved.path} lacks {' and '.join(missing)}. It holds {saved.listing()}. Choose "
                f"with {option('query', 'KEY')} and {option('candidate', 'KEY')}, or with just one "
                "to audit one matrix."
                f"{saved.advice()}",
            )
    if not set(_PAIR) <= {*own, *given}:  # These only shape retrieval.
        own = {role: name for role, name in own.items() if role not in ("group", "reference")}
    own = {role: name for role, name in own.items() if role not in ("mask", *_FOUND)}
    mask = None if "mask" in given else saved.mask_of([*own.values(), *chosen, *again])
    if mask and mask not in (*chosen, *again):
        own["mask"] = mask
    used = {*chosen, *(name for listed in (*own.values(), *again) for name in saved.keys(listed))}
    if unused := saved.names(
        without={
            *used,
            *saved.ids(),
            *filter(is_declared_id, saved.entries),
            *_splits_in(saved),
        }
    ):
        names = saved.listing(unused)
        warn(
            f"Not used from {saved.path}: {names}. "
            f"Options such as {option('category', 'KEY')} give one a role."
        )
    return own


def key_for(role: str, saved: ArrayFile) -> str:
    """The array that a file of its own holds for a role."""
    for key in MASKS if role == "mask" else [role]:
        if key in saved.entries:
            return key
    if role not in (*_NAMES, "mask"):
        others = [name for name in ROLES if name not in _PAIR] + list(MASKS)
        return saved.choose(saved.matrices(without=others), role, role)
    keys: list[str] = []
    for key in saved.names(without={*ROLES, *saved.ids()}):
        entry = saved.entries[key]
        if entry.columns and not entry.is_float and not np.isin(entry.read(), (0, 1)).all():
            keys += entry.columns  # Several labels, and not one that is multi-hot.
        elif entry.shape and not (entry.is_matrix and entry.is_float):
            keys.append(key)
    if not keys and len(only := saved.names(without={*ROLES, *saved.ids()})) == 1:
        keys = only  # Such as multi-hot labels saved as floats.
    if role == "label":
        keys = [key for key in keys if not is_declared_id(key)] or keys
    return saved.choose(keys, role, role)
