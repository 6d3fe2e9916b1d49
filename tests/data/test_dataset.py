"""Files of images, as people save them."""

import h5py
import numpy as np
import pytest

from jepa_readability import InputError
from jepa_readability.data import rows
from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.files import read_dataset
from jepa_readability.formats import arrays

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(60, 6, 10, 3), dtype=np.uint8)
ARRAYS = {"images": IMAGES, "size": RNG.random(60), "kind": np.array(list("abc") * 20)}


def npz(tmp_path, **changes):
    arrays = {key: value for key, value in (ARRAYS | changes).items() if value is not None}
    np.savez(tmp_path / "a.npz", **arrays)
    return tmp_path / "a.npz"


def hdf5(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("all/images", data=IMAGES, **options)
        file["size"], file["kind"], file["version"] = ARRAYS["size"], ARRAYS["kind"].tolist(), 2


WRITERS = {
    "compressed.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "fortran.npz": lambda path: np.savez(path, **ARRAYS | {"images": np.asfortranarray(IMAGES)}),
    "torch.npz": lambda path: np.savez(path, **ARRAYS | {"images": np.moveaxis(IMAGES, 3, 1)}),
    "column.npz": lambda path: np.savez(path, **ARRAYS | {"size": ARRAYS["size"][:, None]}),
    "names.npz": lambda path: np.savez(path, **ARRAYS, class_names=list("abc"), seed=1),
    "plain.h5": hdf5,
    "chunked.HDF5": lambda path: hdf5(path, chunks=(7, 2, 2, 1), compression="gzip"),
}


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("name", WRITERS)
def test_every_way_of_saving_gives_the_same_data(tmp_path, monkeypatch, name, in_memory):
    expected = read_dataset(npz(tmp_path))
    if not in_memory:
        monkeypatch.setattr(rows, "IN_MEMORY_BYTES", 0)
        monkeypatch.setattr(arrays, "_BLOCK_BYTES", 2000)
    WRITERS[name](tmp_path / name)
    data, index = read_dataset(tmp_path / name), np.array([[59, 0], [7, 7]])
    np.testing.assert_array_equal(data.images[index], IMAGES[index])
    assert data.digest == expected.digest and data.span == (0, 255)
    np.testing.assert_equal(data.factors, {"size": ARRAYS["size"], "kind": np.arange(60) % 3})


@pytest.mark.parametrize("change", [{"images": IMAGES[::-1]}, {"size": -ARRAYS["size"]}])
def test_other_content_has_another_digest(tmp_path, change):
    assert read_dataset(npz(tmp_path)).digest != read_dataset(npz(tmp_path, **change)).digest


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A pickle was loaded.",)


def test_the_layout_of_dsprites(tmp_path, capsys):
    classes = np.stack([np.zeros(60, int), np.arange(60) // 20, np.arange(60) % 5], 1)
    arrays = {"latents_classes": classes, "latents_values": classes / 4, "id": np.arange(60)}
    np.savez(tmp_path / "d.npz", imgs=IMAGES[..., 0] > 99, metadata=np.array(Trap()), **arrays)
    data = read_dataset(tmp_path / "d.npz")
    kinds = {name: values.dtype.kind for name, values in data.factors.items()}
    assert kinds == {
        f"latents_{k}_{i}": t for k, t in (("classes", "i"), ("values", "f")) for i in (1, 2)
    }
    notes = capsys.readouterr().err
    assert "metadata" in notes and "latents_values_0 of" in notes
    assert data.image_shape == (6, 10, 1)
    assert sorted(np.concatenate(data.splits)) == list(range(60))
    assert len(set(data.factors["latents_classes_1"][data.splits.test])) == 3

    choice = FactorChoice(("latents_values", "id"), classes=("latents_values_1",), numbers=("id",))
    factors = read_dataset(tmp_path / "d.npz", choice=choice).factors
    assert [values.dtype.kind for values in factors.values()] == ["i", "f", "f"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"size": np.ones(59)},
            r"`size` .* \(59,\), but a factor needs one row for each of the 60",
        ),
        ({"images": None}, "has no images"),
        ({"masks": IMAGES}, "several arrays that could be the images: images, masks"),
        ({"images": np.where(np.arange(60) == 41, np.nan, IMAGES.T).T}, "Image 41 .* NaN"),
        ({"size": np.where(np.arange(60) == 3, np.inf, 1)}, "size .* infinity"),
        ({"images": IMAGES * 0}, "Every pixel"),
        ({"images": IMAGES[:, None]}, "must be .height, width."),
        ({"size": RNG.random((60, 300))}, "301 factors"),
    ],
)
def test_an_unusable_file_names_the_cause(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        read_dataset(npz(tmp_path, **change))


@pytest.mark.parametrize("name", ["compressed.npz", "plain.h5"])
def test_a_truncated_file(tmp_path, name):
    WRITERS[name](tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:5000])
    with pytest.raises(InputError, match=f"{name}: it is cut off"):
        read_dataset(tmp_path / name)
