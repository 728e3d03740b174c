"""Layouts in which a run could silently read too little, too much or the wrong pairs."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import dlio
from dlio.errors import DamagedError, UsageError
from tests.dataset.test_lookalikes import put
from tests.pipeline.test_decoding_images import picture
from tests.support import generate, load, run, workload

SKIP = {"on_error": "skip"}


def tar_of(members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def warned(words, **sections):
    return any(words in warning for warning in run(**sections)["warnings"])


def field(name, keys):
    with dlio.Loader(workload(dataset={"key": keys})) as loader:
        return [sample.tolist() for batch in loader for sample in batch.field(name)]


def test_a_gap_in_counted_shards_is_named_unless_the_shard_lies_elsewhere():
    for number in (0, 2, 3):
        put(f"train/s-{number:06}.tar", tar_of({"a.jpg": b"1"}))
    with pytest.raises(UsageError, match=r"train/s-000001\.tar is missing"):
        load()
    assert len(load("data/train/*")) == 3
    put("val/s-000001.tar", tar_of({"a.jpg": b"1"}))
    assert len(load()) == 3


def test_splits_inside_a_tar():
    names = [f"set/{split}/c/{row}.jpg" for split, rows in {"train": 3, "val": 2}.items() for row in range(rows)]
    put("all.tar", tar_of({name: name.encode() for name in names}))
    for split, wanted in {None: names[:3], "val": names[3:], "all": names}.items():
        assert [sample.tobytes().decode() for sample in load(dataset={"split": split}).values()] == wanted
    with pytest.raises(UsageError, match="holds the splits train, validation"):
        load(dataset={"split": "test"})
    put("all.tar", tar_of({"train/0.jpg": b"1", "car/1.jpg": b"2"}))
    assert len(load()) == 2
    with pytest.raises(UsageError, match="mark no split"):
        load(dataset={"split": "val"})


def test_a_tar_of_tars_is_refused():
    put("all.tar", tar_of({f"n{number}.tar": tar_of({"0.jpg": b"1"}) for number in range(2)}))
    with pytest.raises(UsageError, match=r"holds archives.*dataset\.key=tar"):
        load()
    assert len(load(dataset={"key": "tar"})) == 2


def test_a_tar_that_was_never_filled_is_damaged():
    whole = tar_of({f"{row}.jpg": b"1" * 4000 for row in range(20)})
    put("a.tar", whole.ljust(128 << 10, b"\0"))  # as `tar -b 256` pads it
    assert len(load()) == 20
    put("a.tar", whole[:4608].ljust(len(whole), b"\0"))
    with pytest.raises(DamagedError, match=r"offset 4608.*only zeros"):
        load()


def test_a_class_in_a_tar_is_an_integer():
    put("a.tar", tar_of({"0.jpg": b"a", "0.cls": b"7", "1.jpg": b"b", "1.cls": b"123\n"}))
    assert field("cls", ["jpg", "cls"]) == [7, 123]
    assert [sample.tolist() for sample in load(dataset={"key": "cls"}).values()] == [7, 123]


def test_short_texts_in_folders_of_classes_are_asked_about():
    for name in (f"{label}/{number}.txt" for label in ("neg", "pos") for number in range(8)):
        put(name, b"A review\nof two lines\n")
    with pytest.raises(UsageError, match=r"dataset\.format"):
        load()
    assert [len(load(dataset={"format": name})) for name in ("files", "text")] == [16, 32]


def test_a_table_named_as_a_folder_of_pictures_is_a_sidecar():
    for row in range(9):
        put(f"00000/{row}.jpg", picture(row))
    pq.write_table(pa.table({"url": np.arange(100)}), "data/00000.parquet")
    assert len(load()) == 9


def test_lists_of_splits_are_not_followed_and_the_run_says_so():
    for row in range(9):
        put(f"VOC/JPEGImages/2007_{row}.jpg", picture(row))
    put("VOC/ImageSets/Main/train.txt", b"2007_0\n2007_1\n")
    put("VOC/ImageSets/Main/val.txt", b"2007_2\n")
    assert len(load()) == 9
    assert warned("Main/train.txt are not followed")
    assert not warned("not followed", dataset={"split": "all"})
    with pytest.raises(UsageError, match="mark no split"):
        load(dataset={"split": "train"})


def test_a_training_split_that_is_only_inferred_is_told():
    for name in ("src/a.py", "src/b.py", "test/a.py", "test/b.py"):
        put(f"project/{name}", b"pass\n")
    assert warned("marks the split test, so only the rest is read", dataset={"format": "files"})


@pytest.mark.parametrize("name", ["a_train_indexmap_100ns_2048sl_1234s_doc_idx.npy", "train_order.npy"])
def test_a_cache_beside_megatron_marks_no_split(name):
    for path in generate("megatron", 1, 8, 4000, "made"):
        put(f"a{path.suffix}", path.read_bytes())
    np.save(f"data/{name}", np.arange(40))
    assert len(load()) == 8


def test_a_shard_that_the_index_of_mds_lacks_is_left_over():
    shard = generate("mds", 1, 8, 400)[0]
    Path("data/dlio-manifest.json").unlink()
    put("train/shard.00009.mds", shard.read_bytes())
    assert len(load()) == 8
    assert warned("that index.json does not list")


def test_a_compressed_file_of_other_content_is_no_copy():
    put("a.jsonl", b'{"a": 1}\n' * 100)
    put("a.jsonl.gz", gzip.compress(b'{"a": 2}\n' * 300))
    with pytest.raises(UsageError, match="begins otherwise"):
        load()


def test_labels_do_not_take_the_place_of_emptied_data():
    put("data.npy", b"")
    np.save("data/mean.npy", np.zeros(32))
    with pytest.raises(dlio.DlioError, match="no file of the dataset is sound"):
        load(reader=SKIP)


@pytest.mark.parametrize(
    ("images", "labels"),
    [({0: 2, 1: 2, 3: 2}, {0: 2, 2: 2, 3: 2}), ({0: 3, 1: 2}, {0: 2, 1: 3}), ({10: 2, 11: 2}, {20: 2, 21: 2})],
)
@pytest.mark.parametrize("name", ["hdf5", "zarr"])
def test_keys_are_never_paired_across_groups(name, images, labels):
    Path("data").mkdir()
    root = h5py.File("data/a.h5", "w") if name == "hdf5" else zarr.open_group("data/a.zarr", mode="w")
    for key, counts in {"image": images, "label": labels}.items():
        for group, rows in counts.items():
            root[f"scan_{group:03}/{key}"] = np.full((rows, 4), 1 + group)
    del root
    with pytest.raises(UsageError, match=r"same groups.*scan_0\d+/image .* would go with .*scan_0\d+/label"):
        load(dataset={"key": ["image", "label"], "sample_axis": 0})


def test_series_in_groups_of_their_own_are_paired_by_their_numbers():
    Path("data").mkdir()
    with h5py.File("data/a.h5", "w") as file:
        for row in range(12):
            file[f"images/{row}"] = np.full(4, row)
            file[f"labels/label_{row:03}"] = row
    assert field("labels/*", ["images/*", "labels/*"]) == list(range(12))


def test_time_on_a_later_axis_is_warned_of():
    Path("data").mkdir()
    with h5py.File("data/a.nc", "w") as file:
        file["t2m"] = np.zeros((12, 100, 37), "f4")
        file.create_dataset("time", data=np.arange(37)).make_scale()
    assert warned("Time is not the first axis of t2m")


def test_rows_of_two_shapes_are_warned_of():
    Path("data").mkdir()
    np.save("data/inputs.npy", np.zeros((7, 12, 10)))
    np.save("data/outputs.npy", np.zeros((7, 3, 10)))
    assert warned("rows differ in shape", dataset={"sample_axis": 0})


def test_a_further_key_may_have_no_value():
    Path("data").mkdir()
    pq.write_table(pa.table({"x": [1, 2], "caption": pa.array([None, ""], pa.string())}), "data/a.parquet")
    assert field("caption", ["x", "caption"]) == [[], []]
    with pytest.raises(UsageError, match="hold no values"):
        load(dataset={"key": "caption"})


@pytest.mark.parametrize("damaged", [b"", b"\0" * 900, gzip.compress(b'{"text": "a"}\n' * 99)[:-9]], ids=len)
def test_a_damaged_shard_of_jsonl_is_skipped_under_a_key(damaged):
    put("a.jsonl.gz", damaged)
    put("b.jsonl.gz", gzip.compress(json.dumps({"text": "sound"}).encode()))
    assert [sample.tobytes() for sample in load(dataset={"key": "text"}, reader=SKIP).values()] == [b"sound"]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_the_only_table_is_empty(name):
    put(name, b"")
    with pytest.raises(dlio.DlioError, match="no file of the dataset is sound"):
        load(reader=SKIP)


def test_a_cut_picture_is_found_among_several_kinds():
    put("0.png", picture(0, "PNG"))
    put("1.webp", picture(1, "WEBP"))
    put("2.jpg", picture(2)[:-40])
    with pytest.raises(DamagedError, match=r"2\.jpg"):
        load()
    assert len(load(reader={"verify": "none"})) == 3


def test_avif_is_decoded():
    put("0.avif", picture(0, "AVIF"))
    put("1.png", picture(1, "PNG"))
    assert {sample.shape[-1] for sample in load(dataset={"decode_images": True}).values()} == {3}


def test_a_table_of_prose_gives_its_rows():
    row = b'"' + b"A long review, with commas. " * 4 + b'",1'
    put("a.csv", b"review,label\n" + (row + b"\n") * 5)
    assert [sample.tobytes() for sample in load().values()] == [row] * 5


def test_a_stray_word_is_shown_whole_and_a_question_mark_is_missing():
    put("a.csv", b"1,?\n" + b"1,2\n" * 1500 + b'3,"1,200"\n')
    with pytest.raises(DamagedError, match="'1,200' is in a column of numbers"):
        load()
    samples = load(reader=SKIP | {"batch_size": 999})
    assert len(samples) == 1501
    assert np.array_equal(samples[0], [1, np.nan], equal_nan=True)


@pytest.mark.parametrize("cell", ['"1,200.5"', "1 200", "(60.25)", "60.25-", "\u221260", "$12", "12 kg"])
def test_numbers_as_a_spreadsheet_shows_them_are_named_as_the_cause(cell):
    put("a.csv", ("id,price\n" + f"1,{cell}\n" * 5).encode())
    assert warned("Save them as plain numbers")


def test_rows_without_a_header_that_end_in_a_delimiter_are_named():
    put("a.csv", b"1.5,2.5,\n" * 5)
    assert warned("end in a delimiter")


def test_a_run_of_levels_that_overruns_its_page_is_damage():
    Path("data").mkdir()
    table = pa.table({"x": [True, None, False, True] * 8})
    pq.write_table(table, "data/a.parquet", compression="none", write_statistics=False)
    sound = Path("data/a.parquet").read_bytes()
    levels = b"\x09" + b"\xdd" * 4  # a packed run of four bytes
    assert sound.count(levels) == 1
    put("a.parquet", sound.replace(levels, b"\x7f" + levels[1:]))
    with pytest.raises(DamagedError, match="fewer levels"):
        load()
