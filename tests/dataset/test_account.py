"""Which files of a folder are read, what the others are, and when the user must choose."""

import bz2
import gzip
import io
import lzma
import os
import random
import struct
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import zstandard

from dlio.dataset.account import Role
from dlio.dataset.listing import Wanted, list_files
from dlio.errors import UsageError
from dlio.formats.detection import format_by_content
from dlio.storage.file_system.backend import FileSystem
from dlio.storage.file_system.catalog import FileSystemCatalog
from dlio.storage.glob_pattern import expand_braces
from tests.support import answer, command, generate, load, run, this_process


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("0.jpg"))


def arrow(file, writer=pa.ipc.new_stream):
    with writer(file, TABLE.schema) as stream:
        stream.write_table(TABLE)


TABLE = pa.table({"a": [1, 2, 3]})
NOISE = np.random.default_rng(0).bytes(2000)
MASK = NOISE[:200]
PROSE = b"It was, they said, the best of times.\nAnd 2 more lines.\nThe end\n"
LINES = b'{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n'
NUMBERS = b"1 2.5 3\n4 5 6e-3\n"
CONTENTS = {
    ".tar": written(tar),
    ".parquet": written(lambda file: pq.write_table(TABLE, file)),
    ".arrow": written(arrow),
    ".npy": written(lambda file: np.save(file, np.ones(500))),
    ".idx": b"MMIDIDX\0\0" + struct.pack("<Q", 1),
    ".jsonl": LINES,
    ".json": b'{\n  "a": 1\n}\n',
    ".xml": b"<annotation/>" * 100,
    ".txt": PROSE * 20,
    ".md": PROSE,
    ".csv": b"a,b\n" + b"10,20\n" * 200,
}
LIST_OF_IMAGES = b"file,class\n" + b"a.jpg,cat\nb.jpg,dog\n" * 100


def make(names):
    """Write the files that the words spell, or a dictionary of such words and their bytes."""
    for words, content in (names if isinstance(names, dict) else {names: None}).items():
        for name in spelled(words):
            path = Path("data", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(CONTENTS.get(path.suffix, NOISE) if content is None else content)


def spelled(words):
    return [name for word in words.split() for name in expand_braces(word)]


def listed(place="data", **wanted):
    backend = FileSystem(place)
    return list_files(backend, backend.catalog(lambda: None), Wanted(**wanted))


def names_in(listing):
    return sorted(path.removeprefix("data/") for path in listing.paths)


# The files, the format, the data, and the counts of the other files.
LAYOUTS = {
    "img2dataset": ("{0..2}.{tar,parquet} {0..2}_stats.json", "webdataset", "{0..2}.tar", {"sidecar": 6}),
    "audio": ("{a,b,c}.wav d.flac metadata.csv README.md", "files", "{a,b,c}.wav d.flac", {"sidecar": 2}),
    "captions": ("{a,b}.{jpg,txt,json,xml}", "jpeg", "{a,b}.jpg", {"label": 6}),
    "yolo": (
        {"images/{train,val}/{a,b}.png data.yaml": None, "labels/{train,val}/{a,b}.txt": NUMBERS},
        "png",
        "images/train/{a,b}.png",
        {"label": 2, "other_split": 4, "sidecar": 1},
    ),
    "kaggle": (
        {"images/{a,b}.jpg": None, "{train,test}.csv": LIST_OF_IMAGES},
        "jpeg",
        "images/{a,b}.jpg",
        {"label": 2},
    ),
    "coco": (
        "{train,val}2017/{1,2}.jpg annotations/instances_{train,val}2017.json",
        "jpeg",
        "train2017/{1,2}.jpg",
        {"label": 1, "other_split": 3},
    ),
    "mixed images": ("a.jpg b.png c.webp", "files", "a.jpg b.png c.webp", {}),
    "any series": ("{a,b,c}.xyz LICENSE", "files", "{a,b,c}.xyz", {"sidecar": 1}),
    "dicom": ("1.2.840.{7..9}", "files", "1.2.840.{7..9}", {}),
    "documents": ("{0..11}.json", "files", "{0..11}.json", {}),
    "spark": (
        "{,_temporary/0/,_delta_log/,__MACOSX/}part-0.parquet _SUCCESS .part-0.parquet.crc",
        "parquet",
        "part-0.parquet",
        {"leftover": 5},
    ),
    "save_to_disk": (
        "{train,test}/{data-00000-of-00001.arrow,state.json,dataset_info.json} train/cache-0f.arrow dataset_dict.json",
        "arrow",
        "train/data-00000-of-00001.arrow",
        {"sidecar": 3, "leftover": 1, "other_split": 3},
    ),
    "imdb": (
        "en/{train,test,unsupervised}-00000-of-00001.parquet",
        "parquet",
        "en/train-00000-of-00001.parquet",
        {"other_split": 2},
    ),
    "named files": ("{train,val,test}.jsonl", "jsonl", "train.jsonl", {"other_split": 2}),
    "x and y": ({"x.npy": None, "y.npy": CONTENTS[".npy"][:200]}, "npy", "x.npy", {"label": 1}),
    "letters": ("{x,y,z}.npy", "npy", "{x,y,z}.npy", {}),
    "lines named json": ({"{a,b}.json": LINES, "notes.json": None}, "jsonl", "{a,b}.json", {"sidecar": 1}),
    "corpus": ({"{a,b}.txt README.txt": None, "c.txt": NUMBERS}, "text", "{a,b,c}.txt", {"sidecar": 1}),
    "numbers": ({"{1,2}.txt": NUMBERS}, "csv", "{1,2}.txt", {}),
    "megatron": ("{a,b}.{bin,idx} tokenizer.json", "megatron", "{a,b}.bin", {"sidecar": 1}),
    "bare bins": ("{a,b}.bin", "files", "{a,b}.bin", {}),
    "mds": (
        "shard.{0,1}.mds.zstd shard.0.mds index.json",
        "mds",
        "shard.0.mds shard.1.mds.zstd",
        {"sidecar": 1, "leftover": 1},
    ),
    "store": (".zgroup {train,test}/{.zarray,0.0}", "zarr", ".zgroup {train,test}/{.zarray,0.0}", {}),
    "stores": ("{train,val}.zarr/{zarr.json,c/0}", "zarr", "train.zarr/{zarr.json,c/0}", {"other_split": 2}),
    "a class of images": ("{bus,train}/{1,2}.jpg", "jpeg", "{bus,train}/{1,2}.jpg", {}),
    "a class of arrays": ("{bus,car,train}/1.npy", "npy", "{bus,car,train}/1.npy", {}),
    "a class in names": ("{bus,train}_{1,2}.jpg", "jpeg", "{bus,train}_{1,2}.jpg", {}),
    "classes with such words": ("{a,b,c,toy_train,test_tube}/1.jpg", "jpeg", "{a,b,c,toy_train,test_tube}/1.jpg", {}),
    "a class in a split": ("{train,val}/{bus,train}/1.jpg", "jpeg", "train/{bus,train}/1.jpg", {"other_split": 2}),
    "only train": ("train/{1,2}.jpg README.md", "jpeg", "train/{1,2}.jpg", {"sidecar": 1}),
    "only test": ("test-{0,1}.tar", "webdataset", "test-{0,1}.tar", {}),
    "a small stranger": ("{0..9}.tar logo.png", "webdataset", "{0..9}.tar", {"unknown": 1}),
    "voc": (
        {
            "VOC/JPEGImages/2007_{1..4}.jpg VOC/Annotations/2007_{1..4}.xml": None,
            "VOC/Segmentation{Class,Object}/2007_{1,2}.png": MASK,
        },
        "jpeg",
        "VOC/JPEGImages/2007_{1..4}.jpg",
        {"label": 8},
    ),
    "cityscapes": (
        {
            "leftImg8bit/{train,val}/ulm/ulm_{1,2}_leftImg8bit.png": None,
            "gtFine/{train,val}/ulm/ulm_{1,2}_gtFine_{color.png,labelIds.png,polygons.json}": MASK,
        },
        "png",
        "leftImg8bit/train/ulm/ulm_{1,2}_leftImg8bit.png",
        {"label": 4, "sidecar": 2, "other_split": 8},
    ),
    "nnu-net": (
        "imagesTr/la_{1,2}_000{0,1}.nii.gz labelsTr/la_{1,2}.nii.gz imagesTs/la_3_000{0,1}.nii.gz dataset.json",
        "files",
        "imagesTr/la_{1,2}_000{0,1}.nii.gz",
        {"label": 2, "other_split": 2, "sidecar": 1},
    ),
    "carvana": (
        "{train,test}/a{1,2}.jpg train_masks/a{1,2}_mask.gif",
        "jpeg",
        "train/a{1,2}.jpg",
        {"label": 2, "other_split": 2},
    ),
    "kvasir": ("Kvasir-SEG/{images,masks}/{a,b}.jpg", "jpeg", "Kvasir-SEG/images/{a,b}.jpg", {"label": 2}),
    "masks of arrays": ("{xray,masks}/{1,2}.npy", "npy", "xray/{1,2}.npy", {"label": 2}),
    "masks beside": ("{1,2}{,_mask}.png", "png", "{1,2}.png", {"label": 2}),
    "brats": ("a/a_{t1,t2,seg}.nii b/b_{t1,t2,seg}.nii", "files", "a/a_t{1,2}.nii b/b_t{1,2}.nii", {"label": 2}),
    "kits": ("case_{1,2}/{imaging,segmentation}.nii.gz", "files", "case_{1,2}/imaging.nii.gz", {"label": 2}),
    "lits": ("{volume,segmentation}-{1,2}.nii", "files", "volume-{1,2}.nii", {"label": 2}),
    "a class of masks": ("{cat,dog,mask,Ford_GT}/1.jpg", "jpeg", "{cat,dog,mask,Ford_GT}/1.jpg", {}),
    "a class in the plural": ("{gloves,hats,masks}/1.jpg", "jpeg", "{gloves,hats,masks}/1.jpg", {}),
    "nuclei": ("{a,b}/{images,masks}/1.png", "png", "{a,b}/images/1.png", {"label": 2}),
    "states": ("{raw,other,mask_on,mask_off}/1.jpg", "jpeg", "{raw,other,mask_on,mask_off}/1.jpg", {}),
    "modalities": ("{rgb,depth,label}/1.png", "png", "{rgb,depth}/1.png", {"label": 1}),
    "faces": ("with{,out}_mask/1.jpg logo.jpg", "jpeg", "with{,out}_mask/1.jpg logo.jpg", {}),
    "masks in names": ("{cat,mask}_{1,2}.jpg", "jpeg", "{cat,mask}_{1,2}.jpg", {}),
    "intel": ("seg_{train,test}/{sea,city}/1.jpg", "jpeg", "seg_train/{sea,city}/1.jpg", {"other_split": 2}),
    "cyclegan": ("{train,test}{A,B}/1.jpg", "jpeg", "train{A,B}/1.jpg", {"other_split": 2}),
    "sets": ("{train,test}set/1.jpg", "jpeg", "trainset/1.jpg", {"other_split": 1}),
    "cifar": (
        "data_batch_{1..5} test_batch batches.meta readme.html",
        "files",
        "data_batch_{1..5}",
        {"other_split": 1, "sidecar": 2},
    ),
    "held out": ("{a,b,test}.jsonl", "jsonl", "{a,b}.jsonl", {"other_split": 1}),
    "no test": ("{a,b,test_scores}.csv", "csv", "{a,b,test_scores}.csv", {}),
    "one picture": ("{a,b,test}.jpg", "jpeg", "{a,b,test}.jpg", {}),
    "benchmarks": ("{Human,Sem}Eval/1.jsonl Math/1.jsonl", "jsonl", "{HumanEval,SemEval,Math}/1.jsonl", {}),
    "copies": (
        {"train-0.csv test-0.csv": None, "train-{0,1}.csv.gz": gzip.compress(CONTENTS[".csv"])},
        "csv",
        "train-0.csv train-1.csv.gz",
        {"leftover": 1, "other_split": 1},
    ),
    "two compressions": (
        {"a.jsonl.gz": gzip.compress(LINES), "a.jsonl.zst": zstandard.compress(LINES)},
        "jsonl",
        "a.jsonl.gz",
        {"leftover": 1},
    ),
    "copies of any file": ("{a,b}-ubyte{,.gz}", "files", "{a,b}-ubyte", {"leftover": 2}),
    "gaps": ("part-{1,5}.npy", "npy", "part-{1,5}.npy", {}),
    "dealt": ("0/a_{0,2}_of_3.npy 1/a_1_of_3.npy", "npy", "0/a_{0,2}_of_3.npy 1/a_1_of_3.npy", {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_file_and_byte_has_its_role(layout):
    files, name, data, others = LAYOUTS[layout]
    make(files)
    listing = listed()
    assert (listing.format, names_in(listing)) == (name, sorted(spelled(data)))
    amounts = listing.account.amounts
    assert {role.name.lower(): one.files for role, one in amounts.items() if role != Role.DATA and one.files} == others
    on_disk = sum(path.stat().st_size for path in Path("data").rglob("*") if path.is_file())
    assert amounts[Role.DATA].bytes + listing.account.passed_over.bytes == on_disk


@pytest.mark.parametrize(
    ("files", "message", "wanted", "data"),
    [
        ("a.npy b.tar", r"npy and webdataset .*dataset\.format", {"format": "npy"}, "a.npy"),
        ("a.parquet {1,2}.wav", r"dataset\.format", {"format": "parquet"}, "a.parquet"),
        ("{1..9}.{wav,mp4}", r"dataset\.format", {"format": "files"}, "{1..9}.{wav,mp4}"),
        ({"a.csv": None, "plot.png": NOISE * 99}, r"dataset\.format", {"format": "csv"}, "a.csv"),
        ("a.npy {1,2}.xyz", r"dataset\.format", {"format": "npy"}, "a.npy"),
        ("tokens.bin", r"dataset\.format", {"format": "files"}, "tokens.bin"),
        ("rows.json", "not JSON Lines", {"format": "jsonl"}, "rows.json"),
        ("{1,2}.avro", r"dataset\.format", {"format": "files"}, "{1,2}.avro"),
        ({"a.nc": b"CDF\1" + NOISE}, "classic NetCDF", {"format": "files"}, "a.nc"),
        ("{train,more}/1.tar", r"dataset\.split", {"split": "train"}, "train/1.tar"),
        ("train/1.tar 2.tar", r"dataset\.split", {"split": "all"}, "train/1.tar 2.tar"),
        ("test/{1..3}.tar 1.tar", r"dataset\.split", {"split": "test"}, "test/{1..3}.tar"),
        ("{trainval,test}/1.jpg", r"dataset\.split", {"split": "trainval"}, "trainval/1.jpg"),
        ("{face,mask}/{1,2}.png", r"dataset\.data_folder", {"place": "data/*"}, "{face,mask}/{1,2}.png"),
        ("images/1.png masks/{1,2}.png", r"dataset\.data_folder", {"place": "data/masks"}, "masks/{1,2}.png"),
        ({"a.jsonl": None, "a.jsonl.gz": NOISE}, "no compressed copy", {"place": "data/*.jsonl"}, "a.jsonl"),
        ("{val,test}/1.tar", r"dataset\.split", {"split": "validation"}, "val/1.tar"),
    ],
)
def test_a_large_share_is_not_passed_over_unless_the_user_chooses(files, message, wanted, data):
    make(files)
    with pytest.raises(UsageError, match=message):
        listed()
    assert names_in(listed(**wanted)) == sorted(spelled(data))


def test_any_split_can_be_named_and_an_evaluation_reads_the_validation():
    make("{train-clean,train-other,dev-clean,test-clean}/1.flac")
    assert names_in(listed()) == ["train-clean/1.flac", "train-other/1.flac"]
    assert names_in(listed(split="train-other")) == ["train-other/1.flac"]
    assert names_in(listed(split="test", evaluates=True)) == ["dev-clean/1.flac"]
    assert len(listed(split="all").paths) == len(listed("data/*").paths) == 4
    with pytest.raises(UsageError, match=r"dataset\.split is tset, .* dev, test, train"):
        listed(split="tset")


def test_masks_are_read_where_only_they_have_the_format():
    make("images/{1,2}.jpg masks/{1,2}.png")
    assert names_in(listed(format="png")) == ["masks/1.png", "masks/2.png"]


def test_a_class_cannot_be_named_as_a_split():
    make("{bus,train}/1.jpg")
    with pytest.raises(UsageError, match="mark no split"):
        listed(split="train")


def test_the_splits_of_a_generated_dataset():
    keys = {"format": "npz", "num_files_train": 3, "num_files_eval": 2, "record_length_bytes": 64}
    for split, files in {"train": 3, "val": 2, "all": 5}.items():
        dataset = run(workflow={"generate_data": True}, dataset=keys | {"split": split})["dataset"]
        assert dataset["files"] == files
        assert split == "all" or dataset["passed_over"]["files"] == 5 - files
    with pytest.raises(UsageError, match=r"dataset\.split is test"):
        load(dataset={"split": "test"})


@pytest.mark.parametrize(
    ("files", "missing"),
    [
        ("train-0000{0,1,3}-of-00004.parquet", "train-00002-of-00004.parquet"),
        ("a-0000{1,3}-of-00003.parquet", "a-00002-of-00003.parquet"),
        ("img_{1..11}_of_12.npy", "img_0_of_12.npy"),
        ("en/a-{0,1}-of-2.npy fr/a-0-of-2.npy", "fr/a-1-of-2.npy"),
    ],
)
def test_a_missing_shard_is_named_unless_a_pattern_chose_the_rest(files, missing):
    make(files)
    with pytest.raises(UsageError, match=f"data/{missing} is missing"):
        listed()
    assert names_in(listed("data/*")) == sorted(spelled(files))


def test_braces():
    make("s-{008..011}.npy {a,b}/1.npy")
    for pattern, data in {
        "s-{009..010}.npy": "s-009.npy s-010.npy",
        "{a,b/,s-008.npy}": "a/1.npy b/1.npy s-008.npy",
        "{a,{a,b}}/*.{npy,npz}": "a/1.npy b/1.npy",
    }.items():
        assert names_in(listed(f"data/{pattern}")) == data.split()
    with pytest.raises(UsageError, match=r"data/s-012\.npy is missing"):
        listed("data/s-{008..012}.npy")
    with pytest.raises(UsageError, match="more than 1,000,000 names"):
        listed("data/{0..99999999999}")


def test_a_megatron_pair_by_its_prefix_or_its_data_file():
    make("corpus.{bin,idx}")
    for place in ("data/corpus", "data/corpus.bin"):
        assert (listed(place).format, names_in(listed(place))) == ("megatron", ["corpus.bin"])
    make({"corpus.idx": NOISE})
    with pytest.raises(UsageError, match=r"dataset\.format"):
        listed()


def test_a_snapshot_of_the_hub_is_its_links():
    make("datasets--me--pets/blobs/0a1b datasets--me--pets/refs/main")
    snapshot = Path("data/datasets--me--pets/snapshots/9f")
    snapshot.mkdir(parents=True)
    for name in ("a.jpg", "b.jpg"):
        os.symlink("../../blobs/0a1b", snapshot / name)
    assert len(listed(str(snapshot)).paths) == 2
    assert listed("data/datasets--me--pets").format == "jpeg"


def test_few_files_are_opened_however_they_are_named(monkeypatch):
    names = ["".join(random.Random(seed).choices("abcdefgh", k=12)) for seed in range(1000)]
    make({" ".join(f"{name}.xyz" for name in names): NOISE[:50]})
    opened = []
    reading = FileSystemCatalog.reading
    monkeypatch.setattr(FileSystemCatalog, "reading", lambda *given: opened.append(given) or reading(*given))
    assert len(listed().paths) == 1000
    assert len(opened) < 100


SIGNED = [
    ("arrow", CONTENTS[".arrow"]),
    ("arrow", written(lambda file: arrow(file, pa.ipc.new_file))),
    ("safetensors", safetensors.numpy.save({"a": np.ones(3)})),
    ("webdataset", zstandard.compress(CONTENTS[".tar"])),
    ("jsonl", b'{"a": "%s"}\r\n' % (b"x" * 9000) * 2),
    ("jsonl", LINES.decode().encode("utf-16")),
    *(("jsonl", pack(LINES)) for pack in (gzip.compress, bz2.compress, lzma.compress, zstandard.compress)),
    ("csv", b"length;width;kind\n" + b"1,5;2,5;rose\n" * 9),
    ("text", b"1\tA sentence, with a comma.\n2\tAnother one.\n"),
    ("text", b"[1] A footnote.\n[2] Another.\n"),
    ("json", b'[\n {"a": 1},\n {"a": 2}\n]'),
]


@pytest.mark.parametrize(("kind", "content"), SIGNED, ids=[kind for kind, _ in SIGNED])
def test_a_file_is_known_by_its_content_and_damage_raises_nothing(kind, content):
    assert format_by_content(io.BytesIO(content), {}) == kind
    draw = random.Random(0)
    for _ in range(20):
        damaged = bytearray(content[: draw.randrange(len(content)) + 1])
        damaged[draw.randrange(len(damaged))] = draw.randrange(256)
        assert isinstance(format_by_content(io.BytesIO(damaged), {}), str | None)


def test_the_result_and_inspect_give_the_account():
    sizes = [path.stat().st_size for path in generate("npy", 3, 2)]
    Path("data/dlio-manifest.json").unlink()
    make({"README.md": b"12345", "test/a.npy": b"123"})
    assert run()["dataset"]["passed_over"] == {"files": 2, "bytes": 8}
    assert run(dataset={"num_files_train": 2})["dataset"]["passed_over"] == {"files": 3, "bytes": 8 + sizes[2]}
    account = answer("inspect", "data", via=this_process)["account"]
    assert (account["data"], account["other_split"]) == ({"files": 3, "bytes": sum(sizes)}, {"files": 1, "bytes": 3})
    assert "sidecar: 1 file, 5 " in command("inspect", "data", via=this_process).stdout
