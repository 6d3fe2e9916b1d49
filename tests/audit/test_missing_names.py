import numpy as np
import pytest

from jepa_readability.audit import audit

# Ten classes far apart, so that a probe which is taught only true labels makes no mistake.
CLASSES, MISSING = np.arange(400) % 10, np.arange(400) >= 200
ROWS = np.eye(10)[CLASSES] + 0.01 * np.random.default_rng(0).standard_normal((400, 10))


@pytest.mark.parametrize(
    "label",
    [
        np.where(MISSING, -1, CLASSES),
        np.where(MISSING, -100.0, CLASSES),
        np.where(MISSING, -1, CLASSES).astype(object),
        np.where(MISSING, "", CLASSES.astype(str)),
        np.where(MISSING, "-1", CLASSES.astype(str)).astype(np.dtypes.StringDType()),
    ],
)
def test_unlabelled_rows_are_no_class(label):
    result = audit(ROWS, label=label)
    assert (result["labels"], result["probe"]["classes"], result["probe"]["accuracy"]) == (
        10,
        10,
        1,
    )
    assert result["unnamed"] == {"label": 200}
    assert "200 of 400 rows" in result["warnings"][0] and "unlabelled" in result["warnings"][0]


@pytest.mark.parametrize(("label", "classes"), [(CLASSES % 2 * 2 - 1, 2), (CLASSES - 5, 10)])
def test_minus_one_is_a_class_on_a_signed_scale(label, classes):
    result = audit(ROWS, label=label)
    assert (result["probe"]["classes"], result["warnings"]) == (classes, [])


def test_no_labelled_row_means_no_probe():
    result = audit(ROWS, label=np.full(400, -1))
    assert (result["labels"], result["probe"]) == (0, None)
    assert "no linear probe" in result["warnings"][1]


def test_a_missing_category_is_one_more_and_missing_instances_are_each_their_own():
    names = np.where(MISSING, -1, CLASSES)
    assert "counts as one more category" in " ".join(audit(ROWS, category=names)["warnings"])
    assert audit(ROWS, instance=names)["instances"] == 10 + 200
