from pathlib import Path

import h5py
import numpy as np
import pytest

import dlio
from tests.support import answer, command, error_of, generate, load, this_process, tree

ALIKE = ("format", "files", "samples", "dtype", "shape", "compression")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("tfrecord", {"record_length_bytes_stdev": 2000, "compression": "gzip", "compress_ratio": 3}),
        (
            "hdf5",
            {
                "record_dims": [40, 50],
                "record_element_type": "float32",
                "chunk_dims": [2, 8, 50],
                "compression": "gzip",
            },
        ),
        ("npz", {"num_subfolders_train": 2}),
        ("npy", {"record_element_type": "int16"}),
        ("csv", {"compression": "xz"}),
    ],
)
def test_the_imitation_looks_like_the_dataset_and_has_nothing_of_it(name, keys):
    size = 900 if name == "csv" else 9000  # Compressing text with xz is slow.
    generate(name, 4, 100, size, "secret", file_prefix="secret", **keys)
    Path("secret/dlio-manifest.json").unlink()
    before = tree("secret")
    real = answer("inspect", "secret", "--write-workload", "like.yaml", via=this_process)
    assert (real["format"], real["files"], real["samples"]) == (name, 4, 400)
    assert real["compression"] == keys.get("compression", "none")
    assert "secret" not in Path("like.yaml").read_text()
    assert tree("secret") == before
    dlio.run(dlio.load_workload("like.yaml", {"train.seed": 5}))
    like = answer("inspect", "imitation", via=this_process)
    assert [like[key] for key in ALIKE] == [real[key] for key in ALIKE]
    assert like["bytes"] == pytest.approx(real["bytes"], rel=0.05)
    assert like["sample_bytes"] == pytest.approx(real["sample_bytes"], rel=0.5 if name == "tfrecord" else 0)


def test_the_sizes_are_those_of_the_samples():
    generate("tfrecord", 3, 50, 5000, record_length_bytes_stdev=900)
    sizes = np.array([len(x) for x in load().values()])
    found = answer("inspect", "data", via=this_process)["sample_bytes"]
    assert [found[key] for key in ("min", "max", "mean", "stdev")] == pytest.approx(
        [sizes.min(), sizes.max(), sizes.mean(), sizes.std()]
    )


def test_several_arrays_are_listed_and_strays_counted():
    Path("d").mkdir()
    Path("d/_SUCCESS").touch()
    with h5py.File("d/a.h5", "w") as file:
        file["a"] = np.arange(4)
        file["g/b"] = np.ones((2, 3))
    found = answer("inspect", "d", via=this_process)
    assert [found[key] for key in ("keys", "key", "samples", "files_passed_over")] == [["a", "g/b"], "g/b", 2, 1]
    assert "a, g/b; the samples are in a" in command("inspect", "d", "dataset.key=a", via=this_process).stdout


def test_a_file_is_never_overwritten():
    generate()
    Path("mine.yaml").write_text("precious")
    assert "exists" in error_of("inspect", "data", "-o", "mine.yaml", status=2, via=this_process)
    assert Path("mine.yaml").read_text() == "precious"
