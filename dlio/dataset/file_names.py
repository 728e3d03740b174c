"""What the name of a file or a folder says about it."""

import os
import re
from typing import NamedTuple

from dlio.dataset.account import Role
from dlio.workload.keys.dataset import FORMAT_TRAITS, IMAGES

DOCUMENT = "document"  # a kind of file that describes data more often than it is data
CONTAINER = "container"  # a kind of file that holds many samples, in a form that dlio does not read
ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
_NAME_PATTERNS = {
    name: re.compile(traits.names, re.IGNORECASE) for name, traits in FORMAT_TRAITS.items() if traits.names
}

# Files of one family make one dataset, whatever their suffixes.
_MEDIA_FAMILIES = {
    "image": "jpg jpeg png jpe jfif webp bmp gif tif tiff avif heic heif jxl jp2 ppm pgm pbm pnm exr",
    "audio": "wav flac mp3 ogg oga opus m4a aac aif aiff au wma sph",
    "video": "mp4 m4v mov mkv webm avi mpg mpeg flv wmv",
    "scan": "dcm dicom nii nrrd mha",
    "tensor": "pt pth",
}
MEDIA = {f".{suffix}": family for family, suffixes in _MEDIA_FAMILIES.items() for suffix in suffixes.split()}
_SUFFIX = re.compile(r"(\.[a-z0-9]*[a-z][a-z0-9]*)(\.(gz|bz2|xz|zstd?))?$")
_COMPRESSIONS = frozenset(("gz", "bz2", "xz", "zst", "zstd", "lz4", "br", "snappy", "zip"))
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_A-Za-z\d]+")
_DOCUMENT = re.compile(r"\.(json|xml|html?|pdf|md|rst|ya?ml|toml|cfg|ini|log|py|sh|ipynb|srt|vtt|textgrid)")
_CONTAINER = re.compile(r"\.(7z|rar|mdb|ldb|db|sqlite\d?|duckdb|orc|avro|lance|rec|beton|xlsx?|array_record)")
_LEFTOVER = re.compile(
    r"^(\.|~\$|_[^.]*$|thumbs\.db$|desktop\.ini$|cache-.*\.arrow$)"
    r"|_indexmap_.*\.npy$|-gptdataset-.*\.(npy|txt)$"  # Megatron's caches
    r"|(\.(crc|lock|tmp|partial|incomplete|crdownload|bak|pyc)|~|_\$folder\$)$"
)
_SIDECAR = re.compile(
    r"^((readme|licen[cs]e|(md|sha)\d+sums?)[^.]*$|copying$|notice$)"
    r"|^(readme|licen[cs]e|copying|notice|changelog|citation|(md|sha)\d+sums?|checksums?)\.(txt|md|rst|cff)$"
    r"|^(state|index|dataset_infos?|dataset_dict|features|dlio-.*)\.json$"
    r"|\.(idx|index|md\d|sha\d+)$"
)
_LABEL_WORD = re.compile(r"(?<![a-z])(y|labels?|targets?)(?![a-z])")
_SIDECAR_WORD = re.compile(
    r"(?<![a-z])(annotations?|captions?|classes|classnames|transcripts?|trans|meta|metadata|manifest|index|info|stats"
    r"|vocab|merges|tokenizer|config|submission|requirements|urls|ids|mean|std)(?![a-z])"
)
LABEL_FOLDER = re.compile(r"(^|/)(labels?|targets?|annotations?)/", re.IGNORECASE)
LEFTOVER_FOLDER = re.compile(
    r"(^|/)(_temporary|_delta_log|_spark_metadata|__MACOSX|__pycache__|lost\+found|@eaDir|\$RECYCLE\.BIN)/"
)
# The cache of the Hugging Face Hub keeps the bytes in blobs/, and links to them from snapshots/ under their real names.
HUB_BLOBS = re.compile(r"(datasets|models)--[^/]*/(blobs|refs)/")
HUB_SNAPSHOT = re.compile(r"(^|/)snapshots/[^/]+/")


class FileName(NamedTuple):
    """What a file's name says."""

    kind: str | None  # a format, `DOCUMENT` or `CONTAINER`
    suffix: str  # in lower case, without that of a compression
    role: Role | None = None  # where the name settles that the file is no data
    likely_role: Role | None = None  # where the name suggests so, as labels.npy does
    compression: str = ""  # its suffix, such as .gz


def parse_name(name: str) -> FileName:
    """Return what a name says. Its numbers make no difference."""
    name = name.lower()
    match = _SUFFIX.search(name)
    suffix = match[1] if match else ""
    if _LEFTOVER.search(name):
        return FileName(None, "", Role.LEFTOVER)
    if _SIDECAR.search(name):
        return FileName(None, "", Role.SIDECAR)
    _, dot, ending = name.rpartition(".")
    compression = dot + ending if ending in _COMPRESSIONS else ""
    if suffix in MEDIA:
        media = next((image for image in IMAGES if _NAME_PATTERNS[image].search(name)), "files")
        return FileName(media, suffix, compression=compression)
    kind = next((format_name for format_name, names in _NAME_PATTERNS.items() if names.search(name)), None)
    if kind == "megatron":  # Only the index beside a .bin file can tell.
        kind = None
    elif kind is None and _DOCUMENT.fullmatch(suffix):
        kind = DOCUMENT
    elif kind is None and _CONTAINER.fullmatch(suffix):
        kind = CONTAINER
    stem = stem_of(name)
    likely_role = Role.LABEL if _LABEL_WORD.search(stem) else Role.SIDECAR if _SIDECAR_WORD.search(name) else None
    return FileName(kind, suffix, None, likely_role, compression)


def stem_of(name: str) -> str:
    """Return the part of a name that a file shares with its captions and annotations."""
    return name.partition(".")[0]


def words_of(name: str) -> str:
    """Return the words and numbers of a name in lower case, with spaces between: "jpeg images 2" for JPEGImages_2."""
    return " ".join(_WORD.findall(name)).lower()


def format_by_name(path: str) -> str | None:
    """Return the format that a file's name stands for. A .txt file is as likely to be a note, and has none."""
    kind = parse_name(os.path.basename(path)).kind
    return None if kind in ("text", DOCUMENT, CONTAINER) else kind
