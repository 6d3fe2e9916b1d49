"""The encoder, and the heads that objectives add to it."""

from jepa_readability.models.encoder import Encoder
from jepa_readability.models.heads import Head, Predictor

__all__ = ["Encoder", "Head", "Predictor"]
