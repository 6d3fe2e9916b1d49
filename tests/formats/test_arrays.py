import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from jepa_readability import InputError
from jepa_readability.formats import read_matrix as read
from jepa_readability.formats.arrays import read_npz

VALUES = np.arange(240).reshape(20, 12) / 4


def save(path, array):
    if path.suffix == ".npy":
        np.save(path, array)
    elif path.suffix == ".npz":
        np.savez_compressed(path, x=array)
    else:
        save_file({"x": array}, path)
    return path


@pytest.fixture(params=["npy", "npz", "safetensors"])
def path(request, tmp_path):
    return tmp_path / f"saved.{request.param}"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_number_types_come_back(path, dtype):
    found = read(save(path, VALUES.astype(dtype)))
    assert found.dtype == dtype
    np.testing.assert_array_equal(found.astype(np.float64), VALUES)


def test_a_file_cut_anywhere_is_refused(path):
    whole = save(path, VALUES).read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="empty" if length == 0 else "Can't read"):
            read(path)


@pytest.mark.parametrize("saver", [np.save, np.savez])
def test_batches_saved_to_one_open_file_are_refused(tmp_path, saver):
    with (tmp_path / "batches").open("wb") as file:
        for batch in np.split(VALUES, 4):
            saver(file, **{"arr" if saver is np.save else "x": batch})
    with pytest.raises(InputError, match=r"several saves.*numpy\.concatenate"):
        read(tmp_path / "batches")


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_batches_appended_under_one_key_are_refused(tmp_path):
    for batch in np.split(VALUES, 2):
        with zipfile.ZipFile(tmp_path / "a.npz", "a") as file, file.open("x.npy", "w") as member:
            np.save(member, batch)
    with pytest.raises(InputError, match="several saves"):
        read_npz(tmp_path / "a.npz", ["x"])


def test_eight_bit_floats_are_refused(tmp_path):
    with pytest.raises(InputError, match="16 bits or more"):
        read(save(tmp_path / "a.safetensors", VALUES.astype(ml_dtypes.float8_e4m3fn)))


def test_a_missing_file_is_named(path):
    with pytest.raises(InputError, match=r"no file .*saved"):
        read(path)


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_a_missing_key_lists_those_found(tmp_path, suffix):
    with pytest.raises(InputError, match=r"lacks y\. It holds x\."):
        read(str(save(tmp_path / f"saved.{suffix}", VALUES)) + ":y")


def test_read_npz_takes_what_is_asked_for(tmp_path):
    np.savez(tmp_path / "a.npz", a=[1], b=[2], unread=np.array([{}]))
    assert read_npz(tmp_path / "a.npz", ["a"], ["b", "c"]) == {"a": [1], "b": [2]}


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    objects = np.array([Marker()])
    files = [save(tmp_path / name, objects) for name in ("a.npy", "a.npz")]
    for name in ("b.npy", "b.pkl", "b.pt"):
        (tmp_path / name).write_bytes(pickle.dumps(Marker()))
        files.append(tmp_path / name)
    for file in files:
        with pytest.raises(InputError, match=r"plain (NumPy arrays|tensors)|pickle"):
            read(file)
    assert not (tmp_path / "unpickled").exists()
    pickle.loads(files[-1].read_bytes())  # The marker does work.
    assert (tmp_path / "unpickled").exists()
