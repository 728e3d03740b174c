from pathlib import Path

import pytest

import dlio
from dlio.units import format_bytes, format_seconds, parse_bytes
from dlio.workload.keys import value_of
from tests.support import generate, run


def test_a_file_then_overrides():
    Path("w.yaml").write_bytes(
        b"\xef\xbb\xbfdataset:\r\n  format: NPZ\r\n  record_length: 114660.07\r\n  data_folder: ~/d\r\n"
        b"reader: {file_shuffle: off, batch_size: 2, transfer_size: 256KiB}\r\ntrain:\r\n  computation_time: 1e-3\r\n"
        b"workflow:\r\n  generate_data: Yes\r\nstorage:\r\n"
    )
    loaded = dlio.load_workload(Path("w.yaml"), {"reader.batch_size": "8", "train": {"epochs": 3}})
    expected = {
        "dataset.format": "npz",
        "dataset.record_length_bytes": 114660,
        "dataset.data_folder": str(Path.home() / "d"),
        "reader.file_shuffle": "off",
        "reader.batch_size": 8,
        "reader.transfer_size": 262144,
        "train.computation_time": 0.001,
        "train.epochs": 3,
        "workflow.generate_data": True,
    }
    assert {key: value_of(loaded, key) for key in expected} == expected
    with pytest.raises(ValueError, match="frozen"):
        loaded.reader.batch_size = 1


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("reader.batchsize", "reader.batch_size"),
        ("train.batch_size", "reader.batch_size"),
        ("epochs", "train.epochs"),
        ("datset.format", "dataset.format"),
    ],
)
def test_an_unknown_key_names_the_nearest(key, nearest):
    with pytest.raises(dlio.DlioError, match=f"unknown key {key}. The nearest is {nearest}"):
        dlio.load_workload(None, {key: 1})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("reader.batch_size", 0),
        ("reader.batch_size", 1.5),
        ("reader.batch_size", True),
        ("reader.batch_size", "many"),
        ("reader.transfer_size", "3 parsecs"),
        ("reader.transfer_size", "-1"),
        ("reader.transfer_size", "1e999"),
        ("reader.sample_shuffle", True),
        ("dataset.data_folder", "\ud800"),  # no locale encodes it
        ("output.folder", "\ud800"),
        ("train.computation_time", "nan"),
        ("train.computation_time", -1),
        ("train.overlap", "maybe"),
        ("dataset.format", "jpeg2"),
        ("dataset.record_dims", [3, 0]),
        ("dataset.record_element_type", "object"),
        ("dataset.file_prefix", "../up"),
        ("dataset.data_folder", ""),
        ("dataset.compression_level", 10),
    ],
)
def test_a_bad_value_is_shown_with_its_key(key, value):
    with pytest.raises(dlio.DlioError) as caught:
        dlio.load_workload(None, {key: value})
    assert str(caught.value).startswith(f"bad value {value!r} for {key}: it should")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("reader:\n  batch_size: 1\n  batch_size: 2\n", "line 3: batch_size is set twice"),
        ("reader: [", "not a valid workload"),
        ("- 1\n", "not a workload"),
        ("reader: 3\n", "is a section"),
        ("a: !!python/object/apply:os.getcwd []\n", "not a valid workload"),
        ("\0", "not YAML text"),
    ],
)
def test_a_bad_file(text, message):
    Path("w.yaml").write_text(text)
    with pytest.raises(dlio.DlioError, match=message):
        dlio.load_workload("w.yaml")


def test_a_missing_workload_names_the_nearest_preset():
    with pytest.raises(dlio.DlioError, match="nearest preset is imagenet"):
        dlio.load_workload("imagnet")


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("reader", "shuffle_size", 5),
        ("dataset", "enable_chunking", True),
        ("dataset", "compression_level", 9),
        ("train", "compute", "busy"),
        ("checkpoint", "steps_between_checkpoints", 2),
    ],
)
def test_a_key_with_no_effect_gets_one_warning(section, key, value):
    generate()
    warnings = [warning for warning in run(**{section: {key: value}})["warnings"] if key in warning]
    assert [warning.split(":")[0] for warning in warnings] == [f"{section}.{key} has no effect"]


def test_units():
    sizes = ("7", "7B", "2k", "2KiB", "2 KB", "1.5MiB", "1e3")
    assert list(map(parse_bytes, sizes)) == [7, 7, 2048, 2048, 2000, 1_572_864, 1000]
    assert list(map(format_bytes, (1023, 1024, 1_048_575, 10**9))) == ["1023 B", "1.0 KiB", "1.0 MiB", "953.7 MiB"]
    assert list(map(format_seconds, (0.000375, 0.0999, 0.9999, 61))) == ["375 us", "99.9 ms", "1.00 s", "61.00 s"]


def test_hints_of_sizes_reach_mpi_as_plain_numbers():
    key = "storage.mpiio_hints.cb_buffer_size"
    assert dlio.load_workload(None, {key: "4MiB"}).storage.mpiio_hints == {"cb_buffer_size": "4194304"}
    for value in (0, "", "big", "2GiB"):
        with pytest.raises(dlio.DlioError, match=f"for {key}: it should"):
            dlio.load_workload(None, {key: value})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_people_type_it(encoding, tmp_path):
    text = "workflow: {generate_data: Yes}\r\ndataset:\r\n  format: NPZ\r\n  data_folder: ~/größe\r\n"
    text += "train.computation_time: 1e-3\r\n"
    (tmp_path / "w.yaml").write_bytes(text.encode(encoding))
    found = dlio.load_workload("w.yaml")
    assert (found.workflow.generate_data, found.dataset.format, found.train.computation_time) == (True, "npz", 0.001)
    assert found.dataset.data_folder == str(tmp_path.home() / "größe")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {epochs: 1}\ntrain.epochs: 2", "set twice"),
        ("#" * 2**20 + "\n", "1 MiB"),
        ("train: " + "[" * 5000, "nests more than"),
        ("train: &a {epochs: *a}", "more than 20,000 values"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "more than 20,000 values",
        ),
    ],
    ids=range(5),
)
def test_a_file_beyond_the_limits(text, message, tmp_path):
    (tmp_path / "w.yaml").write_text(text)
    with pytest.raises(dlio.DlioError, match=message):
        dlio.load_workload("w.yaml")


@pytest.mark.parametrize("text", ["", " \n\n", "# later\n", "null\n", "---\n", "\ufeff", "reader:"])
def test_an_empty_file_is_refused_by_its_name(text):
    Path("blank.yaml").write_text(text)
    Path("top.yaml").write_text("defaults: [blank]")
    for source in ("blank.yaml", "top.yaml"):
        with pytest.raises(dlio.DlioError, match=r"blank\.yaml is empty"):
            dlio.load_workload(source, {"train.epochs": 2})
