"""The kinds of collapse in words: what was found, the figures behind it, and what to try."""

from collections.abc import Iterator, Sequence
from typing import Any

from jepa_readability.audit.verdict import THRESHOLDS

_MOST_NAMED = 5
_Result = dict[str, Any]


def printable(name: str) -> str:
    """A user's name, cut to 60 characters, with nothing that a terminal would obey."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name[:60])
    return text + "…" * (len(name) > 60)


def listed(role: str, names: Sequence[str]) -> str:
    """The subject of a sentence and its verb, such as `label 3, 7 have`."""
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    shown = ", ".join(map(printable, names[:_MOST_NAMED]))
    return f"{role} {shown}{more} {'has' if len(names) == 1 else 'have each'}"


def sides(result: _Result) -> dict[str, _Result]:
    """Each matrix's measures, under the name by which it is shown."""
    if result["query"] is None:
        return {"embeddings": result["candidate"]}
    return {"queries": result["query"], "candidates": result["candidate"]}


def _showing(result: _Result, kind: str) -> tuple[str, list[_Result]]:
    chosen = {name: side for name, side in sides(result).items() if kind in side["collapse"]}
    return " and ".join(chosen), list(chosen.values())


def kinds(result: _Result) -> Iterator[str]:
    """A sentence for each kind of collapse that a matrix shows by itself."""
    who, shown = _showing(result, "complete")
    if shown:
        yield f"Complete collapse: the {who} are the same in every row, up to rounding."
    who, shown = _showing(result, "dimensional")
    if shown:
        rank = max(side["standardised_rank"] for side in shown)
        yield (
            f"Dimensional collapse: the {who} use about {rank:.1f} of "
            f"{shown[0]['possible_directions']:,} possible directions."
        )
    who, shown = _showing(result, "category")
    if roles := [role for side in shown for role in side["one_point_per"]]:
        yield f"Category collapse: the {who} are nearly one point per {roles[-1]}."
    elif shown:
        names = list(dict.fromkeys(name for side in shown for name in side["shrunken"]["label"]))
        yield f"Category collapse: {listed('label', names)} shrunk to a point."


def figures(result: _Result) -> Iterator[str]:
    """The few figures that decide the verdict, each with its threshold."""
    t = THRESHOLDS
    for name, side in sides(result).items():
        possible = side["possible_directions"]
        if "complete" in side["collapse"]:
            yield f"The {name} have an effective rank of 0: no direction varies."
            continue
        few = f"{int(t.directions * possible):,} or fewer, or a rank under {t.standardised_rank:g}"
        rule = (
            f"A dimensional collapse is {few}."
            if possible >= t.possible_directions
            else f"Under {t.possible_directions} possible, a dimensional collapse isn't judged."
        )
        yield (
            f"The {name}, standardised, have {t.variance:.0%} of their variance in "
            f"{side['directions']:,} of {possible:,} directions, and an effective rank of "
            f"{side['standardised_rank']:.1f}. {rule}"
        )
        for role in ("category", "label"):
            share = side[f"{role}_share"] or 0
            if role in side["one_point_per"] or t.share < share <= t.variance:
                yield (
                    f"The {role} takes {share:.2%} of the variance of the {name}. Over "
                    f"{t.variance:.0%} is a category collapse, whatever they retrieve."
                )
        if names := side["shrunken"].get("label"):
            yield (
                f"In the {name}, {listed('label', names)} under {t.shrunken:.0%} of the mean "
                "variance within a class."
            )
    if result["bits"] is not None:
        remark = ""
        if result["collapse"] and result["retrieval_verdict"] == "informative":
            remark = " It misses this collapse."
        elif result["retrieval_verdict"] == "collapsed" and "category" in result["collapse"]:
            remark = (
                f" Less is a category collapse, once the category or a shared mean takes over "
                f"{t.share:.0%}."
            )
        yield (
            f"Retrieval recovers {result['bits']:z.2f} of {result['bits_max']:.2f} bits, where "
            f"chance is 0 and {t.bits:g} passes.{remark}"
        )


def remedies(result: _Result) -> Iterator[str]:
    """What to try against those kinds, and against a shared mean."""
    own = {kind for side in sides(result).values() for kind in side["collapse"]}
    if "complete" in own:
        yield (
            "Check the export first: the inputs must differ, and float32 keeps differences that "
            "16-bit floats lose. Then check the stop-gradient, the EMA and the learning rate."
        )
    if "dimensional" in own:
        yield (
            "Check the stop-gradient and the predictor, or add a variance and covariance penalty, "
            "as VICReg does. If this is a projector's output, audit the backbone's too."
        )
    if "category" in own and result["retrieval_verdict"] != "collapsed":
        yield (
            "Look for duplicate inputs. A classifier's last layer may do this by design; to keep "
            "what differs within a class, take an earlier layer or add negatives from that class."
        )
    offset = [s for s in sides(result).values() if s["dc_energy"] > THRESHOLDS.dc_energy]
    if any(not side["constant"] for side in offset):
        yield "Try centring: subtract the mean embedding before taking cosines or RankMe."
