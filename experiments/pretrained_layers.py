"""What each layer of DINOv2-small keeps of a sprite, beside its untrained twin and the pixels.

    python experiments/pretrained_layers.py > experiments/results/pretrained_layers.csv

It needs the `hf` extra, takes about 4 CPU minutes, and redraws the plot in `docs/guides/probe.md`.
"""

import sys
from pathlib import Path

import jepa_readability

ROOT = Path(__file__).parents[1]
COLUMNS = ["setting", "layer", "target", "metric", "score", "low", "high"]

if __name__ == "__main__":
    rows = jepa_readability.probe(
        "hf:facebook/dinov2-small",
        data=f"{ROOT}/examples/sprites.py:Sprites",
        layers="all",
        overrides={"probe.pooling": "mean"},
        events=600,
        plot=ROOT / "docs/figures/dinov2_sprites.png",
    )
    table = rows[[*COLUMNS, "collapse", "standardised_rank"]]
    table.to_csv(sys.stdout, index=False, float_format="%.3f")
