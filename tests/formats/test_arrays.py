"""NPY and NPZ in every layout, with NumPy as the oracle."""

from pathlib import Path

import numpy as np
import pytest

import dlio
from tests.support import assert_read, load, run

RANDOM = np.random.default_rng(0)
SAVERS = {
    "npy": lambda stem, x, **_: np.save(stem, x),
    "npz": np.savez,
    "deflated": np.savez_compressed,
}
each_saver = pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)


@each_saver
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [">f8", "U2", "M8[s]", [("a", "<i2"), ("b", "<f8", (2,))], [("名", "u1")]])
@pytest.mark.filterwarnings("ignore:Stored array in format 3")
def test_types_and_orders(save, order, dtype):
    arrays = [RANDOM.integers(0, 99, (count, 3, 4)).astype(dtype, order) for count in (7, 1, 0, 5)]
    for number, array in enumerate(arrays):
        save(str(number), x=array)
    assert_read(".", [sample for array in arrays for sample in array])


@each_saver
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_stated_axis(save, axis):
    array = RANDOM.random((3, 4, 5))
    save("a", x=array)
    assert_read(".", np.moveaxis(array, axis, 0), sample_axis=axis)
    with pytest.raises(dlio.DlioError, match="sample_axis is 3"):
        load(".", dataset={"sample_axis": 3})


@each_saver
@pytest.mark.parametrize("reader", [{}, {"sample_shuffle": "seed", "read_threads": 3}, {"access": "stream"}])
def test_dlios_last_axis_is_recognised_and_each_file_is_read_once(save, reader):
    arrays = RANDOM.integers(0, 256, (4, 32, 32, 20), np.uint8)
    for number, array in enumerate(arrays):
        save(f"img_{number}_of_4", x=array, y=np.zeros(20))
    stored = sum(path.stat().st_size for path in Path().iterdir())
    assert_read(".", [array[..., i] for array in arrays for i in range(20)])
    assert run("img*", reader=reader, train={"epochs": 2})["io"]["bytes_read"] == pytest.approx(2 * stored, rel=0.06)


def test_arrays_beyond_the_room_are_loaded_again():
    arrays = [np.asfortranarray(RANDOM.random((9, 50))) for _ in range(8)]
    for number, array in enumerate(arrays):
        np.save(str(number), array)
    reader = {"sample_shuffle": "seed", "queue_bytes": 1}
    loaded = load(".", reader=reader)
    assert all((loaded[i] == row).all() for i, row in enumerate(np.concatenate(arrays)))
    assert run("*.npy", reader=reader)["io"]["read_amplification"] > 2


@each_saver
def test_a_cube_with_dlios_name_is_ambiguous(save):
    save("img_0_of_1", x=np.ones((4, 4, 4)), y=np.zeros(4))
    with pytest.raises(dlio.DlioError, match=r"Set dataset\.sample_axis to 0 or -1"):
        load(".")


def test_a_wrong_count_is_corrected_by_dlios_axis():
    np.save("img_0_of_1", np.ones((16, 16, 3)))
    with pytest.raises(dlio.DlioError, match="holds 3 samples"):
        load(".", dataset={"num_samples_per_file": 1})


def test_images_beside_their_labels_have_their_samples_first():
    np.savez("a", x=np.ones((4, 4, 4)), y=np.zeros(4))
    np.save("b", np.ones((5, 5, 3)))
    assert [len(load(name)) for name in ("a.npz", "b.npy")] == [4, 5]


@each_saver
def test_pickles_are_never_loaded(save):
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("loaded"),)

    save("a", x=np.array([Trap()]))
    with pytest.raises(dlio.DlioError, match="pickled"):
        load(".")
    assert not Path("loaded").exists()


def with_header(text, data):
    Path("a.npy").write_bytes(b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + data)


@pytest.mark.filterwarnings("error")
def test_a_header_from_python_2():
    with_header(b"{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 3L), }\n", np.arange(6, dtype="<i2").tobytes())
    assert_read("a.npy", np.arange(6, dtype="<i2").reshape(2, 3))


@pytest.mark.parametrize("shape", [b"(2, 99999999999999999999)", b"(-1,)", b"(" * 9000, b"(2**70,)"])
def test_a_corrupt_shape(shape):
    with_header(b"{'descr': '|u1', 'fortran_order': False, 'shape': %s}\n" % shape, bytes(8))
    with pytest.raises(dlio.DlioError, match="corrupt"):
        load("a.npy")


def test_a_single_value():
    np.save("a", np.float32(2.5))
    assert_read("a.npy", [np.float32(2.5)])
