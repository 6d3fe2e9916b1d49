"""An audit in sentences: what was found, the figures behind it, and what to try."""

from collections.abc import Iterator, Sequence
from typing import Any

from jepa_readability.audit.probe import MOST_CLASSES
from jepa_readability.audit.verdict import THRESHOLDS, few_directions, rank_limit
from jepa_readability.data.splits import FEWEST_GROUPS
from jepa_readability.runtime.options import option

FRAME_NAMES = {
    "centred": "centring",
    "without_pc1": "removing the top component",
    "without_pc2": "removing the top 2 components",
    "zca": "ZCA whitening",
}
_Result = dict[str, Any]
_MOST_NAMED = 5


def explain(result: _Result) -> _Result:
    """`finding` is a sentence or two. The other entries are lists of them."""
    failed = result["retrieval_verdict"] in ("collapsed", "unmatched")
    return {
        "finding": _finding(result),
        "evidence": list(_evidence(result)),
        "missed_by": list(_missed_by(result)) if failed else [],
        "advice": [*_remedies(result), *_advice(result, failed)],
        "warnings": [*_name_warnings(result), *_warnings(result), *_control_warnings(result)],
    }


def _finding(result: _Result) -> str:
    sentences = list(_kinds(result))
    if result["bits"] is None:
        return " ".join(sentences) or (
            f"The {result['rows']:,} rows differ, and no rule for a collapse applies. A second "
            "view of each would show whether they also tell which instance they belong to."
        )
    if result["retrieval_verdict"] == "collapsed" or not sentences:
        sentences.append(_retrieval(result))
    if result["beaten_by_control"]:
        sentences.append(
            f"The control does better, with {result['control']['bits']:.2f} bits against "
            f"{result['bits']:z.2f}, so the model has lost some of what its inputs held."
        )
    return " ".join(sentences)


def _retrieval(result: _Result) -> str:
    bits = f"{result['bits']:z.2f} of {result['bits_max']:.2f} bits"
    match result["retrieval_verdict"]:
        case "undecided":
            return (
                f"The median pool holds {result['pool']}, and a verdict needs {THRESHOLDS.pool}. "
                f"The queries recover {bits}."
            )
        case "informative":
            return (
                f"The queries tell which instance they belong to: they recover {bits}, and "
                f"{result['hits_at_1']:.1%} rank their own candidate first."
            )
        case "unmatched":
            return f"The queries vary, but not with their candidates: they recover {bits}."
    if result["query"]["constant"]:
        cause = "all point the same way"
    elif (result["category_share"] or 0) > THRESHOLDS.share:
        cause = f"spend {result['category_share']:.2%} of their variance on the category"
    else:
        cause = f"spend {result['dc_energy']:.2%} of their energy on one shared mean"
    return (
        f"The queries can't tell which instance they belong to: they recover {bits}, and {cause}."
    )


def _missed_by(result: _Result) -> Iterator[str]:
    probe = result["probe"]
    if probe and probe["balanced_accuracy"] >= THRESHOLDS.probe:
        yield (
            f"A linear probe reads the {probe['target']} from the candidates with accuracy "
            f"{probe['accuracy']:.3f} ({probe['shuffled_accuracy']:.3f} on shuffled labels)."
        )
    for side, plural in (("candidate", "candidates"), ("query", "queries")):
        stats = result[side]
        if max(stats["rank"], stats["rankme"]) >= min(THRESHOLDS.rank, result["width"] / 2):
            yield (
                f"The {plural} have an effective rank of {stats['rank']:.1f} and a RankMe of "
                f"{stats['rankme']:.1f}, at width {result['width']}."
            )
    if result["cosine"] >= THRESHOLDS.cosine:
        yield f"A regression loss looks low: 1 − cos is {max(1 - result['cosine'], 0):.4f}."


def _advice(result: _Result, failed: bool) -> Iterator[str]:
    retrieved = result["retrieval_verdict"]
    if result["bits"] is None:
        if not result["collapse"]:  # Otherwise there is more pressing advice.
            yield (
                "Retrieval needs two matrices, query and candidate, in which row i is the same "
                "item: predictions and their targets, or the embeddings of two views."
            )
    elif retrieved == "undecided":
        yield f"Export at least {THRESHOLDS.pool} different instances in each category."
    elif retrieved == "unmatched" and "complete" not in result["collapse"]:
        yield "Check that both matrices have the same row order, and that the predictor is trained."
    elif retrieved == "collapsed" and "complete" not in result["collapse"]:
        yield (
            "Check the stop-gradient and the EMA. Regression is content with one point per "
            "category, so try negatives from the same category, or targets less its mean."
        )

    if failed:
        name, best = max(result["frames"].items(), key=lambda item: item[1]["bits"])
        if best["bits"] >= THRESHOLDS.bits:
            yield f"Identity is faint, not gone: {FRAME_NAMES[name]} gives {best['bits']:.2f} bits."
    if mapped := result["linear_map"]:
        sentence = f"A linear map from the {mapped['from']} recovers {mapped['bits']:z.2f} bits"
        if mapped["bits"] > THRESHOLDS.identity_bits:
            blame = ", so look at the predictor" if failed else ""
            yield f"{sentence}: the {mapped['from']} does hold identity{blame}."
        elif failed:
            yield f"{sentence} of {mapped['bits_max']:.2f}."


def _name_warnings(result: _Result) -> Iterator[str]:
    for role, count in result["unnamed"].items():
        marked = (
            f"The {role} of {count:,} of {result['rows']:,} rows is missing, as -1, NA or empty"
        )
        if role == "label":
            yield f"{marked}. The probe skips them as unlabelled. `missing` names other marks."
        elif role in ("category", "group"):
            yield f"{marked}, which counts as one more {role}. If it means unknown, drop them."


def _warnings(result: _Result) -> Iterator[str]:
    paired = result["query"] is not None
    for plural, stats in sides(result).items():
        if stats["constant"]:
            yield f"The {plural} are constant in direction, up to rounding."
        elif stats["dc_ratio"] > THRESHOLDS.dc_ratio:
            yield (
                f"The {plural} are nearly constant: their mean is {stats['dc_ratio']:,.0f} times "
                "their spread. Faint differences can still retrieve, but 16-bit floats lose them."
            )
        elif stats["dc_energy"] > THRESHOLDS.dc_energy:
            yield (
                f"A shared mean takes {stats['dc_energy']:.2%} of the energy of the {plural}, so "
                "all their cosines are near 1. By itself that is no collapse."
            )
        if count := stats["outliers"]:
            yield (
                f"{count:,} of the {result['rows']:,} {plural} are outliers, far longer than the "
                "others, as a Transformer's sink tokens are. The kinds of collapse are judged "
                "without them, but they lower RankMe and the effective rank."
            )
        share = stats["category_share"] or 0
        if share > THRESHOLDS.share and "category" not in result["collapse"]:
            yield f"The category takes {share:.2%} of the variance of the {plural}."
        if points := stats["shrunken"].get("category"):
            yield (
                f"In the {plural}, {_listed('category', points)} shrunk to a point. That "
                "is normal for a start token or padding, which a mask can leave out."
            )
    if result["labels"] is not None and result["probe"] is None:
        yield (
            f"There is no linear probe or kNN. Each needs 2 to {MOST_CLASSES:,} classes, among "
            f"both the training and the held-out rows, which are never equal; {FEWEST_GROUPS} "
            "independent rows or instances; and no subject on both sides of a given split."
        )
    if result["identical"] and not result["query"]["constant"]:
        yield "Queries and candidates are identical, so retrieval only shows that the rows differ."
    if result["retrieval_verdict"] == "unmatched" and result["categories"] is None:
        yield "Without a category, a collapse to one point per category also reads as unmatched."
    if result["retrieval_verdict"] == "informative":
        judged = [c for c in result["by_category"] or [] if c["queries"] >= THRESHOLDS.pool]
        if weak := sum(c["bits"] < THRESHOLDS.bits for c in judged):
            yield f"{weak} of {result['categories']} categories recover under 1 bit."
    if paired and result["bits_low"] < THRESHOLDS.bits < result["bits_high"]:
        yield "The interval of the bits includes 1, so other instances may give another verdict."


def _control_warnings(result: _Result) -> Iterator[str]:
    control = result["control"]
    if not control or control["bits"] is None:
        return
    if control["bits"] > THRESHOLDS.saturation * control["bits_max"]:
        yield (
            f"The control reaches {control['bits'] / control['bits_max']:.1%} of the ceiling with "
            "no training, so these pools can't rank models. Compare them on hard pools."
        )
    if control["bits"] < THRESHOLDS.bits:
        yield "The control is under 1 bit too. The inputs may not hold identity, or be out of step."
    if control["difference"] and abs(control["difference"]["value"]) <= THRESHOLDS.control_gap:
        yield f"A control within {THRESHOLDS.control_gap} bits of the model is no control."


def printable(name: str) -> str:
    """A user's name, cut to 60 characters, with nothing that a terminal would obey."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name[:60])
    return f"{text}…" if len(name) > 60 else text


def _listed(role: str, names: Sequence[str]) -> str:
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


def _kinds(result: _Result) -> Iterator[str]:
    """A sentence for each kind of collapse that a matrix shows by itself."""
    who, shown = _showing(result, "complete")
    if shown:
        limit = "faint noise" if shown[0]["directions"] else "rounding"
        yield f"Complete collapse: the {who} are the same in every row, up to {limit}."
    who, shown = _showing(result, "dimensional")
    if shown:
        rank = max(x["spikes"] if x["spiked"] else x["standardised_rank"] for x in shown)
        yield (
            f"Dimensional collapse: the {who} use about {rank:.1f} of "
            f"{shown[0]['possible_directions']:,} possible directions."
        )
    who, shown = _showing(result, "category")
    if roles := [role for side in shown for role in side["one_point_per"]]:
        yield f"Category collapse: the {who} are nearly one point per {roles[-1]}."
    elif shown:
        names = list(dict.fromkeys(name for side in shown for name in side["shrunken"]["label"]))
        yield f"Category collapse: {_listed('label', names)} shrunk to a point."
    who, shown = _showing(result, "instance")
    if shown:
        yield f"Instance collapse: the {who} are nearly the same at all positions of an instance."
    who, shown = _showing(result, "cluster")
    if shown:
        points = shown[0]["points"]
        sample = "a sample of " if points["rows"] < result["rows"] - shown[0]["outliers"] else ""
        yield (
            f"Cluster collapse: the {who} have only {points['distinct']:,} distinct points among "
            f"{sample}{points['rows']:,} rows, and {points['largest']:,} rows lie at one."
        )


def _evidence(result: _Result) -> Iterator[str]:
    """The few figures that decide the verdict, each with its threshold."""
    t = THRESHOLDS
    for name, side in sides(result).items():
        possible = side["possible_directions"]
        if "complete" in side["collapse"]:
            yield (
                f"The mean of the {name} is {side['dc_ratio']:,.0f} times their spread, which has "
                "the spectrum of pure noise."
                if side["directions"]
                else f"The {name} have an effective rank of 0: no direction varies."
            )
            continue
        if side["spiked"]:
            yield (
                f"The {name} have {side['spike_share']:.1%} of their variance in {side['spikes']} "
                "of "
                f"{possible:,} directions, and the rest has the spectrum of pure noise."
            )
        few = (
            f"{int(few_directions(result['width'], possible)):,} or fewer, or a rank under "
            f"{rank_limit(possible):.3g}"
        )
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
        if "instance" in side["collapse"]:
            yield (
                f"The instance takes {side['instance_share']:.2%} of the variance of the {name}. "
                f"Over {1 - t.within_instances:.0%} is an instance collapse."
            )
        if names := side["shrunken"].get("label"):
            yield (
                f"In the {name}, {_listed('label', names)} under {t.shrunken:.0%} of the mean "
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


def _remedies(result: _Result) -> Iterator[str]:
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
    if "instance" in own:
        yield (
            "Deep attention can average tokens together, so try an earlier layer. If these are "
            "steps in time, audit them as sequences; if views of one image, give no category."
        )
    if "cluster" in own:
        yield (
            "Look for duplicate inputs, padding without a mask, dead units, or outputs that depend "
            f"on position alone. If rows repeat by design, name their {option('instance')}."
        )
    offset = [s for s in sides(result).values() if s["dc_energy"] > THRESHOLDS.dc_energy]
    if any(not side["constant"] for side in offset):
        yield "Try centring: subtract the mean embedding before taking cosines or RankMe."
