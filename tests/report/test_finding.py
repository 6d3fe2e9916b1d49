import pandas as pd

from jepa_readability.report.page import control_finding

CONFIGS = {"good": {"objective": "ijepa"}, "control": {"objective": "ijepa_collapsing"}}


def words(good, control):
    def run(bits, loss):
        return pd.DataFrame({"bits": [0, bits], "loss": [None, loss]}, index=[0, 50])

    runs = {"good": good, "control": control}
    metrics = {name: {i: run(*end) for i, end in enumerate(ends)} for name, ends in runs.items()}
    return " ".join(control_finding(metrics, CONFIGS))


def test_the_finding_follows_the_figures():
    text = words([(2.5, 0.01), (1.25, 0.08)], [(0.01, 3e-6)])
    assert "I-JEPA learned: 2 of 2 runs reach the bar, with 1.25 to 2.50 bits" in text
    assert "is caught: it has 0.01 bits, although its loss is lower, 3e-06 against 0.01" in text


def test_nothing_is_claimed_that_did_not_happen():
    text = words([(2.5, 0.01), (0.9, 0.08)], [(1.5, 3e-6), (0.0, 3e-6)])
    assert "not learned in every run: 1 of 2" in text and "not caught in 1 of 2" in text
    assert "lower" not in text + words([(2.5, 0.01)], [(0.0, 0.02)])
    assert not words([(2.5, 0.01)], [])
