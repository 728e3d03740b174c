"""Groups the members of a tar file into samples, and chooses the member of each that is delivered."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from dlio.errors import AmbiguousArrayError, DlioError
from dlio.formats.choosing import LARGE_SHARE, USUAL_KEYS
from dlio.formats.tar_members import Member

# Extensions that may stand for each other, since they hold one kind of data.
_KINDS = {
    "images": ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "heic", "jxl", "jp2", "jfif", "ppm"),
    "sound": ("flac", "wav", "mp3", "ogg", "opus", "m4a", "aac", "aif", "aiff", "sph", "wma"),
    "video": ("mp4", "webm", "mkv", "avi", "mov", "m4v", "mpg", "mpeg", "flv", "wmv"),
}
_KIND_OF = {extension: kind for kind, extensions in _KINDS.items() for extension in extensions}
_USUAL = (*USUAL_KEYS, *_KINDS["images"], "npy", "bin", *_KINDS["sound"], *_KINDS["video"])
_LABELS = {"cls", "cls2", "class", "label", "index", "inx", "id"}
_ANNOTATIONS = {*_LABELS, "json", "jsonl", "txt", "text", "csv", "tsv", "xml", "yaml", "yml", "md", "md5", "sha256"}
_NOT_DATA = re.compile(
    r"(\./)?__[^/]*__($|/)|(.*/)?(\.[^/]*|(readme|licen[sc]e|copying)(\.(txt|md|rst))?|thumbs\.db)$",
    re.IGNORECASE | re.DOTALL,
)
_WORDS = re.compile(r"([a-z_][\w-]*\.)+\w+")
_MOST_PARTS = 4  # of an extension such as left.depth.npy.gz
_MOST_LONE_EXTENSIONS = 8
_FEW_STRAYS = 2
_SMALL_BYTES = 1024
MOST_LISTED = 20


class Group(NamedTuple):
    """Neighbouring members that share a name, by extension. A member may have the extension ""."""

    name: str
    archive: int
    members: dict[str, Member]

    def member(self, extensions: Iterable[str]) -> Member | None:
        """Return the member of the first extension that the group has."""
        return next((self.members[extension] for extension in extensions if extension in self.members), None)


def alternatives(key: str) -> tuple[str, ...]:
    """Return the extensions that a key such as `jpg;png` names."""
    return tuple(extension.strip().lstrip(".").lower() for extension in key.split(";"))


def kind_of(extension: str) -> str:
    return _KIND_OF.get(extension, f".{extension}")


def is_annotation(extension: str) -> bool:
    return extension in _ANNOTATIONS


def _endings(name: str) -> list[str]:
    """Return what may be the extension of a name, the longest first: `a.b.c` gives `b.c` and `c`."""
    parts = name.rpartition("/")[2].split(".")[1:][-_MOST_PARTS:]
    return [".".join(parts[first:]) for first in range(len(parts))] or [""]


def _without(name: str, extension: str) -> str:
    return name[: -len(extension) - 1] if extension else name


def _compound_extensions(names: Sequence[str], wanted: Collection[str]) -> set[str]:
    """Return the extensions of several parts, such as seg.png. Any other dot before the last belongs to a name.

    WebDataset cuts every name at its first dot. That is right where the same endings come again in sample after
    sample, and wrong for `etude no. 2.flac` or `cat.12.jpg`.
    """
    stems: dict[str, set[str]] = defaultdict(set)  # by ending, the names before it
    plain: dict[str, set[str]] = defaultdict(set)  # by name, its extensions of one part
    first_parts = set[tuple[str, str]]()
    for name in names:
        *compound, last = _endings(name.lower())
        plain[_without(name.lower(), last)].add(last)
        folder, _, base_name = name.rpartition("/")
        first_parts.add((folder, base_name.partition(".")[0]))
        for ending in compound:
            if " " not in ending:
                stems[ending].add(_without(name.lower(), ending))
    samples = len(first_parts)
    found = set[str]()
    for ending, before in stems.items():
        last = ending.rpartition(".")[2]
        recurs = len(before) > 1 and 2 * len(before) >= samples
        if _WORDS.fullmatch(ending):
            siblings = [plain[stem] for stem in before if stem in plain]
            # `a.seg.png` belongs to `a.jpg`, whereas a single `a.live.flac` beside `a.flac` is a sample of its own.
            accompanies = len(siblings) == len(before) and (len(before) > 1 or last not in siblings[0])
            is_compound = recurs or accompanies or (samples == 1 and len(stems) <= _MOST_LONE_EXTENSIONS)
        else:
            is_compound = recurs and len(stems) <= max(samples, _MOST_LONE_EXTENSIONS)
        if is_compound:
            found.add(ending)
    return found | (stems.keys() & set(wanted))


def _grouped(path: str, members: Sequence[Member], compound: Collection[str]) -> list[Group]:
    groups: list[Group] = []
    for member in members:
        *longer, last = _endings(member.name)
        extension = next((ending for ending in longer if ending.lower() in compound), last)
        name = _without(member.name, extension)
        if not groups or groups[-1].name != name or groups[-1].archive != member.archive:
            groups.append(Group(name, member.archive, {}))
        if groups[-1].members.setdefault(extension.lower(), member) is not member:
            raise DlioError(f"{path} holds {member.name} twice. Pack it again.")
    return groups


def group_members(path: str, members: Sequence[Member], wanted: Collection[str]) -> list[Group]:
    """Return the groups of members, without hidden files and the like. `wanted` are the extensions of a key."""
    members = [member for member in members if not _NOT_DATA.match(member.name)]
    groups = _grouped(path, members, _compound_extensions([member.name for member in members], wanted))
    if wanted and not any(group.member(wanted) for group in groups):
        # Where all are named as `a.left.jpg` is, the key jpg makes each a sample.
        by_last_dot = _grouped(path, members, ())
        if any(group.member(wanted) for group in by_last_dot):
            return by_last_dot
    return groups


def extensions_in(groups: Iterable[Group]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(extension for group in groups for extension in group.members))


def choose_extensions(path: str, groups: Sequence[Group]) -> tuple[str, ...]:
    """Return the extension that holds the samples, or several of one kind if no sample has two of those."""
    counts = Counter(extension for group in groups for extension in group.members)
    kinds_together = set[str]()
    for group in groups:
        kinds = [_KIND_OF[extension] for extension in group.members if extension in _KIND_OF]
        if len(kinds) > 1:
            kinds_together.update(kind for kind in kinds if kinds.count(kind) > 1)

    def kindred(extension: str) -> tuple[str, ...]:
        kind = _KIND_OF.get(extension)
        if kind is None or kind in kinds_together:
            return (extension,)
        return tuple(other for other in _KINDS[kind] if other in counts)

    data = counts.keys() - _ANNOTATIONS or counts.keys() - _LABELS or counts.keys()
    samples = {kindred(extension): sum(counts[other] for other in kindred(extension)) for extension in data}
    most = max(samples.values())
    common = [choice for choice, count in samples.items() if 2 * count > most]
    for choice in (kindred(extension) for extension in _USUAL if extension in counts):
        if choice in common:
            return choice
    if len(common) > 1:
        names = tuple(counts)
        raise AmbiguousArrayError(
            f"the samples of {path} have several members. Set dataset.key to one of: {', '.join(names[:MOST_LISTED])}. "
            "It may name alternatives, as in 'jpg;png'.",
            names,
        )
    return common[0]


def _base_name(group: Group) -> str:
    return group.name.rpartition("/")[2]


def _bytes_of(groups: Iterable[Group]) -> int:
    return sum(member.size for group in groups for member in group.members.values())


def without_strays(groups: list[Group], chosen: Collection[str], *, by_user: bool) -> list[Group]:
    """Return the groups that are samples, even if they lack the chosen member.

    The others are a sample's files that lie apart from it, such as `labels/1.txt`, or a few that describe the dataset,
    such as `classes.txt`. They must be a small share of the bytes, unless the user chose the member.
    """
    complete = [group for group in groups if group.member(chosen)]
    if len(complete) in (0, len(groups)):
        return groups
    names = {(group.archive, group.name) for group in complete}
    base_names = set(map(_base_name, complete))
    of_samples = set(extensions_in(complete))
    of_descriptions = {"", *_ANNOTATIONS} - of_samples
    apart = []
    describing = []
    for number, group in enumerate(groups):
        if group.member(chosen):
            continue
        in_other_folder = _base_name(group) in base_names and not group.members.keys() & of_samples
        if in_other_folder or (group.archive, group.name) in names:
            apart.append(number)
        elif group.members.keys() <= of_descriptions:
            describing.append(number)
    strays = set(apart + describing if len(describing) <= _FEW_STRAYS else apart)
    small = max(LARGE_SHARE * _bytes_of(groups), _SMALL_BYTES * len(strays))
    if not by_user and _bytes_of(groups[number] for number in strays) > small:
        return groups
    return [group for number, group in enumerate(groups) if number not in strays]
