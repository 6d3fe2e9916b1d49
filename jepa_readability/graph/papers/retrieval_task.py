"""The queries and pools on which every model, ceiling and control is scored."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jepa_readability.audit import pools, retrieval, summaries
from jepa_readability.audit.frames import ranks_in_frames
from jepa_readability.audit.retrieval import Ranks
from jepa_readability.graph.papers.corpus import ASPECTS, Corpus
from jepa_readability.graph.papers.graphs import Graphs

_ALL_ASK_UP_TO = 2500  # Papers.
_SAMPLE = 444  # Of each split of a larger corpus, for 4,000 queries in all.
_SCORES_AT_ONCE = 2**22

Scores = dict[str, dict[str, Any]]  # By split.
# From an aspect and some papers to the scores (those papers, all papers) of their queries.
Scorer = Callable[[str, np.ndarray], np.ndarray]


def flat(latents: np.ndarray) -> np.ndarray:
    """From (papers, aspects, width) to the rows that the audit takes."""
    return latents.reshape(-1, latents.shape[-1])


def row_names(papers: int) -> dict[str, Any]:
    """Each flat row's aspect and paper, under the audit's names for them."""
    instance, category = np.indices((papers, len(ASPECTS))).reshape(2, -1)
    return {"category": category, "instance": instance}


def rows_of(papers: np.ndarray) -> np.ndarray:
    return (len(ASPECTS) * papers[:, None] + np.arange(len(ASPECTS))).ravel()


@dataclasses.dataclass(frozen=True)
class RetrievalTask:
    """Some papers of each split ask for each of their aspects, among those of all the papers."""

    papers: int
    asking: Mapping[str, np.ndarray]
    hard: np.ndarray  # For each of `rows`, its nearest rows in the same field, hardest first.

    @classmethod
    def create(cls, corpus: Corpus, graphs: Graphs) -> "RetrievalTask":
        most = None if graphs.papers <= _ALL_ASK_UP_TO else _SAMPLE
        asking = {split: papers[:most] for split, papers in corpus.splits.items()}
        hard = pools.hard_pools(
            flat(graphs.aspect_means()),
            rows=rows_of(np.concatenate(list(asking.values()))),
            group=np.unique([p.field for p in corpus.papers], return_inverse=True)[1].repeat(3),
            size=min(pools.SIZES[-1], graphs.papers - 1),
            **row_names(graphs.papers),
        )
        return cls(graphs.papers, asking, hard)

    @property
    def rows(self) -> np.ndarray:
        return rows_of(np.concatenate(list(self.asking.values())))

    @property
    def _sizes(self) -> list[int]:
        return [size for size in pools.SIZES if size < self.papers]

    def score(self, queries: np.ndarray, targets: np.ndarray, *, frames: bool = False) -> Scores:
        """Scores arrays of (papers, aspects, width) by cosine."""
        sides, names = (flat(queries), flat(targets)), {"rows": self.rows, **row_names(self.papers)}
        return self._summarise(
            retrieval.ranks(*sides, **names),
            pools.ranks_in_pools(*sides, self.hard, sizes=self._sizes, **names),
            ranks_in_frames(*sides, **names) if frames else {},
        )

    def score_with(self, scorer: Scorer) -> Scores:
        """Scores any other kind of match."""
        by_size: dict[int, list] = {size: [] for size in (0, *self._sizes)}
        for first, aspect in enumerate(ASPECTS):
            own = np.arange(first, len(self.hard), len(ASPECTS))
            for at in np.array_split(own, 1 + len(own) * self.papers // _SCORES_AT_ONCE):
                gold = self.rows[at] // len(ASPECTS)
                scores, hard = scorer(aspect, gold), self.hard[at] // len(ASPECTS)
                for size, parts in by_size.items():
                    pool = hard[:, :size] if size else None
                    parts.append((at, retrieval.ranks_from_scores(scores, gold, pools=pool)))
        ranks = {size: retrieval.in_order(parts) for size, parts in by_size.items()}
        return self._summarise(ranks.pop(0), ranks, {})

    def _summarise(self, ranks: Ranks, hard: dict[int, Ranks], frames: dict[str, Ranks]) -> Scores:
        scores = {}
        for split, papers in self.asking.items():
            at = np.flatnonzero(np.isin(ranks.instance, papers))
            own, by_aspect = ranks.take(at), at.reshape(-1, len(ASPECTS)).T
            scores[split] = summaries.summarise(own) | {
                "aspects": {
                    a: _brief(ranks.take(i)) for a, i in zip(ASPECTS, by_aspect, strict=True)
                },
                "hard_pools": {str(size): _brief(r.take(at)) for size, r in hard.items()},
                "frames": {name: _brief(r.take(at)) for name, r in frames.items()},
                # For paired comparisons between systems.
                "by_paper": summaries.query_bits(own).reshape(len(papers), -1).mean(1).tolist(),
            }
        return scores


def _brief(ranks: Ranks) -> dict[str, float]:
    return {
        "bits": summaries.bits(ranks),
        "bits_max": summaries.bits_max(ranks),
        "median_rank": float(np.median(ranks.rank)),
        "margin": float(ranks.margin.mean()),
    }
