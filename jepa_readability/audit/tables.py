"""An audit's figures as rows of text, for the terminal and the page alike."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jepa_readability.audit.findings import FRAME_NAMES, printable, sides
from jepa_readability.runtime.errors import require, type_name

NOTES = {
    "evidence": "Why",
    "advice": "What to try",
    "warnings": "Warnings",
    "missed_by": "Usual checks that would have missed it",
}
_GEOMETRY = (
    ("category share of variance", "category_share", ".2%"),
    ("instance share of variance", "instance_share", ".2%"),
    ("label share of variance", "label_share", ".2%"),
    ("effective rank, within categories", "rank", ".1f"),
    ("effective rank, pooled", "pooled_rank", ".1f"),
    ("effective rank, standardised", "standardised_rank", ".1f"),
    ("directions for 99%, standardised", "directions", ",d"),
    ("RankMe (uncentred singular values)", "rankme", ".1f"),
    ("α-ReQ", "alpha_req", "z.2f"),
    ("LiDAR", "lidar", ".1f"),
    ("DC ratio", "dc_ratio", ".3g"),
    ("DC energy", "dc_energy", ".2%"),
)
_MOST_CATEGORIES = 5
_Result = dict[str, Any]


class TextTable(NamedTuple):
    columns: tuple[str, ...]  # The first is the title.
    rows: Sequence[tuple[str, ...]]


def headline(result: _Result) -> str:
    """The verdict in a word or three. Results from before the kinds of collapse have none."""
    if "episodes" in result:
        return "no collapse found" if result["verdict"] == "undecided" else result["verdict"]
    healthy = result["bits"] is None and result.get("collapse") == []
    word = "no collapse found" if healthy else result["verdict"]
    possible = min(result["width"], result["rows"] - 1)
    if word != "collapsed" and possible < result["thresholds"].get("possible_directions", 0):
        return f"{result['verdict']}: too few directions to judge the rank"
    if word == "informative" and result.get("beaten_by_control"):
        return "informative, but less so than the control"
    return word


def describe(result: _Result) -> str:
    """An audit in words, as the command prints it.

    Args:
        result: what `audit` or `audit_sequences` returned, or its JSON holds.

    Returns:
        The verdict, the figures that led to it, what to try, and then every measure.

    Examples:
      >>> z = np.random.default_rng(0).normal(size=(200, 16))
      >>> print(jr.audit.describe(jr.audit.audit(z)))
      NO COLLAPSE FOUND...
    """
    is_audit = isinstance(result, Mapping) and "verdict" in result
    require(is_audit, f"`describe` takes what `audit` returned, not {type_name(result)}.")
    blocks = [textwrap.fill(f"{headline(result).upper()}. {result['finding']}", 100)]
    for key, title in NOTES.items():
        notes = [
            textwrap.fill(note, 100, initial_indent="- ", subsequent_indent="  ")
            for note in result.get(key, ())
        ]
        if notes:
            blocks.append("\n".join([f"{title}:", *notes]))
    for table in () if "episodes" in result else tables(result):
        lines = [table.columns, *((f"  {name}", *cells) for name, *cells in table.rows)]
        widths = [max(38, *(len(line[0]) for line in lines))]
        widths += [max(map(len, column)) for column in zip(*lines, strict=True)][1:]
        blocks.append("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
    return "\n\n".join(blocks)


def tables(result: _Result) -> Iterator[TextTable]:
    control = result["control"] or {}
    systems = {
        n: s for n, s in (("model", result), ("control", control)) if s.get("bits") is not None
    }
    if systems:
        yield _retrieval(systems)
    yield _geometry(result)
    others = [(FRAME_NAMES[name], score) for name, score in (result["frames"] or {}).items()]
    if mapped := result["linear_map"]:
        others.append((f"a linear map from the {mapped['from']}", mapped))
    if others:
        yield TextTable(
            ("Retrieval after", "bits"), [(name, _bits(score)) for name, score in others]
        )
    if hard := {name: s["hard_pools"] for name, s in systems.items() if s["hard_pools"]}:
        rows = [(f"K = {k}", *(_bits(score[k]) for score in hard.values())) for k in hard["model"]]
        yield TextTable(("Hard pools", *hard), rows)
    if len(result["by_category"] or []) > 1:
        weakest = sorted(result["by_category"], key=lambda c: c["bits"])[:_MOST_CATEGORIES]
        rows = [
            (printable(c["name"]), f"{c['bits']:z.2f} of {c['bits_max']:.2f}", f"{c['queries']:,}")
            for c in weakest
        ]
        yield TextTable(("Weakest categories", "bits", "queries"), rows)
    if probe := result["probe"]:
        keys = {"accuracy": "accuracy", "balanced accuracy": "balanced_accuracy", "AUC": "auc"}
        rows = [(n, f"{probe[k]:.3f}", f"{probe['shuffled_' + k]:.3f}") for n, k in keys.items()]
        yield TextTable(
            (f"Linear probe of the {probe['target']}", "held out", "shuffled labels"), rows
        )
    if knn := result.get("knn"):
        rows = [
            ("accuracy", f"{knn['accuracy']:.3f}", f"{knn['majority']:.3f}"),
            ("balanced accuracy", f"{knn['balanced_accuracy']:.3f}", ""),
        ]
        yield TextTable(
            (f"kNN, the {knn['neighbours']} nearest", "held out", "majority guess"), rows
        )
    if result["phase"]:
        yield _phase(result["phase"])


def _bits(score: _Result) -> str:
    return "{bits:z.2f} [{bits_low:z.2f}, {bits_high:z.2f}] of {bits_max:.2f}".format_map(score)


def _retrieval(systems: dict[str, _Result]) -> TextTable:
    forms = {
        "MRR": "{mrr:.3g} [{mrr_low:.3g}, {mrr_high:.3g}]",
        "MRR by chance": "{mrr_chance:.3g}",
        "p-value, at most": "{p_value:.2g}",
        "hits at 1 and 10": "{hits_at_1:.1%}, {hits_at_10:.1%}",
        "median rank": "{median_rank:,.0f} of {pool:,}",
        "margin, in standard deviations": "{margin:z.2f}",
        "queries": "{queries:,}",
    }
    rows = [("bits [95% interval]", *map(_bits, systems.values()))]
    rows += [(name, *map(form.format_map, systems.values())) for name, form in forms.items()]
    if difference := systems.get("control", {}).get("difference"):
        paired = "{value:+z.3f} [{low:+z.3f}, {high:+z.3f}]".format_map(difference)
        rows.append(("bits over the control, paired", paired, ""))
    return TextTable(("Retrieval", *systems), rows)


def _geometry(result: _Result) -> TextTable:
    shown = sides(result) | ({"control": result["control"]} if result["control"] else {})
    rows = [
        (name, *("" if s.get(key) is None else format(s[key], form) for s in shown.values()))
        for name, key, form in _GEOMETRY
        if key != "rank" or result["categories"]
    ]
    return TextTable(("Geometry", *shown), [row for row in rows if any(row[1:])])


def _phase(phase: _Result) -> TextTable:
    forms = [
        ("predicted from ρ = {share:.4f} alone", "bits_from_share", phase["match_from_share"]),
        ("with κ = {kappa:z.2f} and ε = {epsilon:.2f}", "bits_predicted", phase["match"]),
        ("measured", "bits_measured", None),
    ]
    remarks = {None: "", True: ", a match", False: ", no match"}
    rows = [
        (name.format_map(phase), f"{phase[key]:z.2f} of {phase['bits_max']:.2f}{remarks[match]}")
        for name, key, match in forms
        if phase[key] is not None
    ]
    return TextTable((f"Phase model, for a pool of {phase['pool']:,}", "bits"), rows)
