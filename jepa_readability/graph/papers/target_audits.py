"""Is the target worth predicting? These audits look at the corpus, and at no model."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline

from jepa_readability.audit.linalg import spans, unit
from jepa_readability.graph.papers.corpus import ASPECTS, Corpus, Paper
from jepa_readability.graph.papers.graphs import RELATIONS, Graphs
from jepa_readability.graph.papers.task import grams, tokens

# Rabby and Auer's gates on a relation that is derived from the data.
FEWEST_EDGES, MOST_DUPLICATES, MOST_GENERICNESS = 2000, 0.2, 0.15

_TEMPLATING_PAPERS = 2000
_FUNCTION_WORDS = """
    a about above after against all also although among an and any are as at be because been before
    being below between both but by can could did do does during each either for from further had
    has have he her here his how however i if in into is it its less may might more most much must
    neither no nor not of on once only or other our out over per shall she should since so some
    such than that the their them then there therefore these they this those through thus to under
    until up upon us very was we were what when where whereas whether which while who whom whose
    why will with within without would yet you
"""


def reducibility(graphs: Graphs) -> dict[str, dict[str, Any]]:
    """For each relation with edges, whether they follow from the node counts.

    `totals_agree` is Rabby and Auer's test: as many edges as nodes at one end. That can be chance,
    so `reducible` asks more of every paper: one edge from each parent, or one parent for all
    children.
    """

    def papers_of(kind: str) -> np.ndarray:
        counts = np.diff(graphs.starts[kind]) if kind in graphs.starts else 1
        return np.repeat(np.arange(graphs.papers), counts)

    def all_have_one(kind: str, ends: np.ndarray) -> np.ndarray:
        degrees = np.bincount(ends, minlength=len(graphs.features[kind]))
        return np.bincount(papers_of(kind), degrees != 1, graphs.papers) == 0

    relations = {}
    for name in graphs.relations():
        (parent, child), (parents, children) = RELATIONS[name], graphs.edges(name)
        one_parent = np.bincount(papers_of(parent)) == 1
        follows = all_have_one(parent, parents) | (one_parent & all_have_one(child, children))
        counts = len(graphs.features[parent]), len(graphs.features[child])
        relations[name] = {
            "edges": len(parents),
            "parents": counts[0],
            "children": counts[1],
            "totals_agree": len(parents) in counts,
            "papers_share": float(follows.mean()),
            "reducible": bool(follows.all()),
        }
    return relations


def genericness(features: np.ndarray, rows: np.ndarray) -> float:
    """The mean cosine of these rows to their centroid, which is the length of that centroid."""
    total = sum(unit(features[rows[span]]).sum(0, np.float64) for span in spans(len(rows)))
    return float(np.linalg.norm(total) / len(rows))


def gates(corpus: Corpus, graphs: Graphs) -> dict[str, Any]:
    """Whether `challenged_by` holds enough real text to reason about.

    A `status` is `pass`, `fail`, or `unavailable` if the corpus lacks what the gate needs.
    """
    texts = [text for paper in corpus.papers for c in paper.claims for text in c.challenges]
    if not texts:
        lack = "contradicting evidence" if "evidence" in graphs.features else "evidence"
        return {"status": "unavailable", "reason": f"This corpus has no {lack}.", "gates": {}}

    def gate(value: float | None, limit: float, passes: bool) -> dict[str, Any]:
        status = "unavailable" if value is None else "pass" if passes else "fail"
        return {"value": value, "limit": limit, "status": status}

    counts, gap = Counter(texts), None
    duplicates = (len(texts) - len(counts)) / len(texts)
    if not graphs.challenges.all():
        evidence, sides = graphs.features["evidence"], (graphs.challenges, ~graphs.challenges)
        challenging, supporting = (genericness(evidence, np.flatnonzero(side)) for side in sides)
        gap = challenging - supporting
    checks = {
        "edges": gate(len(texts), FEWEST_EDGES, len(texts) >= FEWEST_EDGES),
        "duplicates": gate(duplicates, MOST_DUPLICATES, duplicates <= MOST_DUPLICATES),
        "genericness": gate(gap, MOST_GENERICNESS, (gap or 0) <= MOST_GENERICNESS),
    }
    statuses = [entry["status"] for entry in checks.values()]
    return {
        "status": min(statuses, key=["fail", "unavailable", "pass"].index),
        "reason": "This corpus has no supporting evidence to compare with." if gap is None else "",
        "gates": checks,
        "repeated": [[text, count] for text, count in counts.most_common(5) if count > 1],
    }


def templating(papers: Sequence[Paper]) -> dict[str, Any]:
    """How well style alone tells the aspects apart, on the first 2,000 of these papers."""
    papers = papers[:_TEMPLATING_PAPERS]
    words = [tokens(paper.text(aspect)) for paper in papers for aspect in ASPECTS]
    owners, aspects = np.indices((len(papers), len(ASPECTS))).reshape(2, -1)

    def accuracy(vectoriser: CountVectorizer) -> float:
        model = make_pipeline(vectoriser, LogisticRegression())
        with warnings.catch_warnings(action="ignore"):  # An early stop only lowers the accuracy.
            return cross_val_score(model, words, aspects, groups=owners, cv=GroupKFold(5)).mean()

    # Scaled to unit length, so that a text's length is no clue.
    style = TfidfVectorizer(analyzer=list, vocabulary=_FUNCTION_WORDS.split(), use_idf=False)
    function_words, chance = float(accuracy(style)), 1 / len(ASPECTS)
    phrases = {}
    for i, aspect in enumerate(ASPECTS):
        texts = words[i :: len(ASPECTS)]
        counts = Counter(gram for text in texts for gram in dict.fromkeys(grams(text, 4)))
        phrases[aspect] = [[" ".join(gram), n / len(papers)] for gram, n in counts.most_common(5)]
    return {
        "papers": len(papers),
        "function_words": function_words,
        "tf_idf": float(accuracy(TfidfVectorizer(analyzer=lambda text: text or [""]))),
        "chance": chance,
        "index": (function_words - chance) / (1 - chance),
        "phrases": phrases,
    }


def audit_target(corpus: Corpus, graphs: Graphs) -> dict[str, Any]:
    shuffled = [corpus.papers[i] for i in np.concatenate(list(corpus.splits.values()))]
    return {
        "reducibility": reducibility(graphs),
        "gates": gates(corpus, graphs),
        "templating": templating(shuffled),
    }
