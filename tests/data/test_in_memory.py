import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import jepa_readability as jr

IMAGES = np.random.default_rng(0).integers(256, size=(60, 6, 8, 3), dtype="u1")
LABEL = np.arange(60) % 3
TENSORS = torch.tensor(IMAGES).permute(0, 3, 1, 2)
FORMS = {
    "array": (IMAGES, {"label": LABEL}),
    "tensor": (TENSORS, pd.DataFrame({"label": LABEL})),
    "list": (list(IMAGES), {"label": LABEL.tolist()}),
    "dataset": (torch.utils.data.TensorDataset(TENSORS, torch.tensor(LABEL)),),
    "pillow": ([(Image.fromarray(x), int(y)) for x, y in zip(IMAGES, LABEL, strict=True)],),
    "dicts": ([{"pixels": x, "label": y} for x, y in zip(TENSORS, LABEL, strict=True)],),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_data_of_the_file(tmp_path, form):
    np.savez(tmp_path / "a.npz", images=IMAGES, label=LABEL)
    data, expected = jr.Dataset(*FORMS[form]), jr.read(tmp_path / "a.npz")
    np.testing.assert_array_equal(data.images, IMAGES, strict=True)
    np.testing.assert_equal(data.factors, {"label": LABEL})
    assert (data.digest, data.labels_digest) == (expected.digest, expected.labels_digest)
    assert str(data) == str(expected)


def test_an_item_is_taken_once_even_if_its_buffer_is_reused():
    class Reusing:
        taken, buffer = 0, np.empty_like(IMAGES[0])

        def __len__(self):
            return 60

        def __getitem__(self, number):
            self.taken += 1
            self.buffer[:] = IMAGES[number]
            return self.buffer

    np.testing.assert_array_equal(jr.Dataset(items := Reusing()).images, IMAGES)
    assert items.taken == 60


def test_printing_accounts_for_every_column_and_row():
    images = IMAGES[[*range(59), 0]]
    factors = {"id": np.arange(60), "pet": [None, "dog", "cat"] * 20, "size": np.arange(60) / 2}
    split = ["train"] * 40 + ["val"] * 10 + ["test"] * 10
    lines = str(jr.Dataset(images, factors, split=split, groups=np.arange(60) // 2)).splitlines()
    assert lines[:5] == [
        "60 images of 6 × 8 with 3 channels, uint8 from 0 to 255",
        "Factors: pet (2 classes: cat, dog); size (a number from 0 to 29.5)",
        "Groups: 29, by `groups`",
        "Split: 39 train, 10 validate and 10 test, as given",
        "Left out: as no factor, id; for pet, 20 rows that have no value; as copies of held-out "
        "images, 1 of the rows",
    ]


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ("photos/", "with `read`"),
        (None, "not NoneType"),
        (torch.utils.data.DataLoader(TENSORS), "give its `dataset`"),
        (["a.png"] * 60, "must be an image"),
        ([*IMAGES[:59], IMAGES[0, 1:]], "Image 59 is"),
        (IMAGES.reshape(60, -1), r"must be \(height, width\)"),
        (np.zeros((60, 6, 8, 10)), "`channel_axis=1`"),
        ([{"image": x, "mask": x} for x in IMAGES], "just one must be an image"),
    ],
)
def test_what_is_no_set_of_images_is_refused(images, cause):
    with pytest.raises(jr.InputError, match=cause):
        jr.Dataset(images)
