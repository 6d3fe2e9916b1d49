"""How readable each factor is from a frozen encoder."""

from jepa_readability.probes.per_image import ImageProbe
from jepa_readability.probes.protocol import Evaluator

__all__ = ["Evaluator", "ImageProbe"]
