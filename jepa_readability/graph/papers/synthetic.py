"""A made-up corpus whose properties are known, so that each audit can be tried from both sides."""

import dataclasses

import numpy as np

from jepa_readability.graph.papers.corpus import (
    ASPECTS,
    FEWEST_PAPERS,
    MOST_PAPERS,
    Claim,
    Corpus,
    Paper,
)
from jepa_readability.graph.papers.text import WIDEST, Features
from jepa_readability.runtime.errors import require, require_range

PLACEHOLDER = "no contradicting evidence was reported"

_TEMPLATES = {
    "claim": "it may be that {} should {} for {} and {} {} {}",
    "method": "we had {} by {} with {} from {} {} {}",
    "result": "there was more {} than {} in {} but not {} {} {}",
}
_PLAIN = "the {} of {} on a {} to {} {} {}"
_SLOTS, _TOPIC_WORDS, _VOCABULARY, _FIELDS = 6, 8, 5000, 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Synthetic:
    """A node's features are √aspect_share · u[type] + √paper_share · v[paper] + noise.

    Each term has unit length before its weight, and the three aspects' u sum to zero. A node's
    text takes about half of its content words from its paper's topic, and says nothing more about
    its features.

    Attributes:
      claims: the mean number per paper. The defaults give the published corpus's proportions.
      supports: the chance that a claim has a supporting evidence node.
      challenges: the chance that it has a challenging one.
      implications: the chance that it has an implication.
      placeholders: the share of challenges that are one stock sentence.
      templating: the chance that a text has its aspect's own function words.
      challenge_signal: the length of a direction added to the features of challenged claims.
      citations: the mean number of earlier papers that one cites.
    """

    papers: int = 600
    width: int = 64
    aspect_share: float = 0.02
    paper_share: float = 0.3
    claims: float = 4.35
    supports: float = 1.0
    challenges: float = 0.48
    implications: float = 1.0
    placeholders: float = 0.26
    templating: float = 0.9
    challenge_signal: float = 0.3
    citations: float = 3.0
    seed: int = 0

    def __post_init__(self) -> None:
        shares = ("aspect_share", "paper_share", "placeholders", "templating", "challenge_signal")
        ranges = dict.fromkeys((*shares, "supports", "challenges", "implications"), (0, 1))
        ranges |= {
            "papers": (FEWEST_PAPERS, MOST_PAPERS),
            "width": (8, WIDEST),
            "citations": (0, 100),
        }
        for name, (low, high) in (ranges | {"claims": (1, 50), "seed": (0, 2**31)}).items():
            require_range(f"synthetic.{name}", getattr(self, name), low, high)
        require(
            self.aspect_share + self.paper_share <= 1,
            "synthetic.aspect_share and synthetic.paper_share must not sum to more than 1.",
        )

    def generate(self) -> tuple[Corpus, Features]:
        rng = np.random.default_rng(self.seed)
        corpus = Corpus("synthetic", tuple(self._paper(rng, i) for i in range(self.papers)))
        features, cites = self._features(rng, corpus), []
        for paper in range(self.papers):
            cited = (
                np.unique(rng.integers(paper, size=rng.poisson(self.citations))) if paper else ()
            )
            cites.append([corpus.papers[other].id for other in cited])
        return dataclasses.replace(corpus, cites=tuple(cites)), features

    def hubs(self) -> np.ndarray:
        """Features for the fields' names, of about unit length."""
        rng = np.random.default_rng([self.seed, 1])
        return rng.standard_normal((_FIELDS, self.width), np.float32) * self.width**-0.5

    def _paper(self, rng: np.random.Generator, number: int) -> Paper:
        topic = rng.integers(_VOCABULARY, size=_TOPIC_WORDS)

        def text(kind: str = "") -> str:
            draws = rng.random(2 * _SLOTS + 1)
            own = topic[(draws[:_SLOTS] * _TOPIC_WORDS).astype(int)]
            words = np.where(
                draws[_SLOTS:-1] < 0.5, own, (draws[:_SLOTS] * _VOCABULARY).astype(int)
            )
            template = _TEMPLATES.get(kind, _PLAIN) if draws[-1] < self.templating else _PLAIN
            return template.format(*(f"w{word}" for word in words.tolist()))

        def maybe(chance: float, stock: float = 0) -> tuple[str, ...]:
            if rng.random() >= chance:
                return ()
            return (PLACEHOLDER if rng.random() < stock else text(),)

        claims = tuple(
            Claim(
                text("claim"),
                maybe(self.supports),
                maybe(self.challenges, self.placeholders),
                maybe(self.implications),
            )
            for _ in range(1 + rng.poisson(self.claims - 1))
        )
        field = f"field {number % _FIELDS}"
        return Paper(f"synthetic-{number}", text(), field, text("method"), text("result"), claims)

    def _features(self, rng: np.random.Generator, corpus: Corpus) -> Features:
        def normal(rows: int, share: float) -> np.ndarray:
            x = rng.standard_normal((rows, self.width), np.float32)
            x *= (share / self.width) ** 0.5
            return x

        *axes, signal, stock = np.linalg.qr(normal(8, 1).T).Q.T
        centre = np.mean(axes[:3], axis=0)
        axes[:3] = [(axis - centre) * 1.5**0.5 for axis in axes[:3]]
        kinds = (*ASPECTS, "paper", "evidence", "implication")

        claims = [claim for paper in corpus.papers for claim in paper.claims]
        of_claim = np.repeat(np.arange(self.papers), [len(p.claims) for p in corpus.papers])
        owners = {
            "claim": of_claim,
            "evidence": np.repeat(of_claim, [len(c.supports + c.challenges) for c in claims]),
            "implication": np.repeat(of_claim, [len(c.implications) for c in claims]),
        }
        topics, texts, features = normal(self.papers, self.paper_share), corpus.texts(), {}
        for kind in texts:
            x = normal(len(texts[kind]), max(1 - self.aspect_share - self.paper_share, 0))
            x += topics[owners.get(kind, slice(None))]
            x += self.aspect_share**0.5 * axes[kinds.index(kind)]
            x[[text == PLACEHOLDER for text in texts[kind]]] = stock
            features[kind] = x
        features["claim"][[bool(c.challenges) for c in claims]] += self.challenge_signal * signal
        return features
