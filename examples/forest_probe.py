"""A probe of your own: a random forest, which reads what is there but not linear."""

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

from jepa_readability.probes import ImageProbe


class Forest(ImageProbe):
    """The base class pools the tokens, scores the predictions, and adds their intervals."""

    name = "forest"

    def predict(self, features: np.ndarray, factors: dict, splits) -> dict:
        predictions = {}
        for name, values in factors.items():
            kind = ExtraTreesRegressor if values.dtype.kind == "f" else ExtraTreesClassifier
            forest = kind(50, max_features="sqrt", random_state=0)
            forest.fit(features[splits.train], values[splits.train])
            predictions[name] = forest.predict(features[splits.test])
        return predictions
