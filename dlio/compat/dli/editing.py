"""Creates and changes DLI's XML files: tests, lists of models and datasets, and computers.

A file is a list of entries, and each entry's values have paths such as `Model/Name`. Comments, attributes, the layout
and tags that dlio does not know all stay.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Literal, NamedTuple, cast
from xml.dom.minidom import Document, Element, Node, Text

from defusedxml import minidom

from dlio.compat.dli.safe_xml import parse_xml
from dlio.errors import UsageError

Kind = Literal["tests", "models", "datasets", "deploy", "remote"]

_DECLARATION = '<?xml version="1.0" encoding="utf-8"?>\n'
_INDENT = "    "
_PATH = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}(/[A-Za-z_][A-Za-z0-9_.-]{0,63}){0,3}")
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MOST_COMBINATIONS = 1000
_MOST_DEPTH = 32


def _below(section: str, tags: Iterable[str]) -> dict[str, str]:
    return {f"{section}/{tag}": "" for tag in tags}


class Layout(NamedTuple):
    """A kind of file."""

    root: str
    entry: str
    values: Mapping[str, str]  # of a new entry


_MODEL = ("Task", "Name", "Precision", "SourceFramework", "ModelPath", "WeightsPath")
_DATASET = ("Name", "Path")
_LOGIN = {"IP": "", "Login": "", "Password": "", "OS": "Linux"}
_CHECKER = ("Config", "Executor", "DatasetPath", "DefinitionPath", "LogFile", "ResultFile")
FRAMEWORK = "FrameworkIndependent/InferenceFramework"
# The tags of each framework that have an effect in dlio.
FRAMEWORK_TAGS = {
    "OpenVINO DLDT": _below("FrameworkDependent", ("Mode", "AsyncRequestCount", "ThreadCount", "StreamCount")),
    "ONNX Runtime Python": _below("FrameworkDependent", ("ExecutionProviders", "ThreadCount", "InterThreadCount")),
    "PyTorch": _below("FrameworkDependent", ("InputShape", "IntraOpThreads")),
    "TensorFlow": _below(
        "FrameworkDependent",
        ("InputShape", "InterOpParallelismThreads", "IntraOpParallelismThreads", "KmpAffinity", "UseXLA"),
    ),
    "Caffe": _below("FrameworkDependent", ("ThreadCount", "KmpAffinity")),
    "MXNet": _below("FrameworkDependent", ("Mode", "InputShape")),
}
_NEW_TEST = {
    **_below("Model", _MODEL),
    "Model/Task": "classification",
    "Model/Name": "resnet50",
    "Model/Precision": "FP32",
    **_below("Dataset", _DATASET),
    FRAMEWORK: "PyTorch",
    "FrameworkIndependent/BatchSize": "1",
    "FrameworkIndependent/Device": "CPU",
    "FrameworkIndependent/IterationCount": "10",
    "FrameworkIndependent/TestTimeLimit": "0",
    "FrameworkDependent": "",
}
LAYOUTS: dict[Kind, Layout] = {
    "tests": Layout("Tests", "Test", _NEW_TEST),
    "models": Layout("Models", "Model", dict.fromkeys(_MODEL, "")),
    "datasets": Layout("Datasets", "Dataset", dict.fromkeys(_DATASET, "")),
    "deploy": Layout("Computers", "Computer", _LOGIN | {"DownloadFolder": "", "DatasetFolder": "", "ModelFolder": ""}),
    "remote": Layout(
        "Computers",
        "Computer",
        _LOGIN
        | {"FTPClientPath": ""}
        | _below("Benchmark", ("Config", "Executor", "LogFile", "ResultFile"))
        | _below("AccuracyChecker", _CHECKER),
    ),
}


def kind_of(text: str) -> Kind | None:
    """Tell from a file, or from its beginning, which of DLI's it is."""
    root = re.search(r"<(\w+)", re.sub(r"<!--.*?-->", "", text, flags=re.DOTALL))
    kinds = [kind for kind, layout in LAYOUTS.items() if root and layout.root == root[1]]
    if "remote" in kinds and re.search(r"<(FTPClientPath|Benchmark)", text):
        return "remote"
    return "tests" if root and root[1] == "Test" else next(iter(kinds), None)


def new_file(kind: Kind) -> str:
    """Return a file with one entry."""
    root = LAYOUTS[kind].root
    file = DliFile(f"<{root}>\n</{root}>", "the file", kind)
    file.add()
    return file.text()


def _children(element: Element) -> list[Element]:
    return [node for node in element.childNodes if isinstance(node, Element)]


def _is_blank(node: Node | None) -> bool:
    return isinstance(node, Text) and not node.data.strip()


def _indent_of(element: Element) -> str:
    before = element.previousSibling
    return before.data.rpartition("\n")[2] if isinstance(before, Text) and _is_blank(before) else ""


def _leaves(element: Element, prefix: str = "") -> Iterator[tuple[str, Element]]:
    for child in _children(element):
        if _children(child):
            yield from _leaves(child, f"{prefix}{child.tagName}/")
        else:
            yield prefix + child.tagName, child


def _text_of(element: Element) -> str:
    return "".join(node.data for node in element.childNodes if isinstance(node, Text)).strip()


class DliFile:
    """One file, in memory. Entries are counted from 0."""

    def __init__(self, text: str, place: str, kind: Kind) -> None:
        root = parse_xml(text, place)  # It refuses entities, and names the line of a mistake.
        if root.find("/".join("*" * _MOST_DEPTH)) is not None:
            raise UsageError(f"{place} nests its tags more than {_MOST_DEPTH} deep.")
        self._document: Document = minidom.parseString(text)
        self._root = cast(Element, self._document.documentElement)
        self._layout = LAYOUTS[kind]
        # Some of DLI's own files are a single test with no list around it.
        if self._root.tagName == self._layout.entry:
            entry = self._root
            self._root = self._document.createElement(self._layout.root)
            self._document.replaceChild(self._root, entry)
            self._insert(self._root, entry, None)
        if self._root.tagName != self._layout.root:
            raise UsageError(f"{place} should begin with <{self._layout.root}>, and not <{self._root.tagName}>.")

    def text(self) -> str:
        for element in self._root.getElementsByTagName("*"):
            if not element.childNodes:  # DLI writes <Tag></Tag>, and not <Tag/>.
                element.appendChild(self._document.createTextNode(""))
        return _DECLARATION + "".join(f"{node.toxml()}\n" for node in self._document.childNodes)

    def _elements(self) -> list[Element]:
        return [child for child in _children(self._root) if child.tagName == self._layout.entry]

    def _entry(self, number: int) -> Element:
        elements = self._elements()
        if not 0 <= number < len(elements):
            raise UsageError(f"the file has no {self._layout.entry} {number + 1}. Reload the page.")
        return elements[number]

    def entries(self) -> list[dict[str, str]]:
        """Return each entry's values. Of tags with one path, the first counts."""
        found = []
        for element in self._elements():
            values: dict[str, str] = {}
            for path, leaf in _leaves(element):
                values.setdefault(path, _text_of(leaf))
            found.append(values)
        return found

    def _insert(self, parent: Element, new: Element, after: Element | None) -> Element:
        """Put an element on a line of its own: after a sibling, or else at the end of its parent."""
        siblings = _children(parent)
        indent = _indent_of(siblings[-1]) if siblings else _indent_of(parent) + _INDENT
        if not _is_blank(parent.lastChild):
            parent.appendChild(self._document.createTextNode("\n" + _indent_of(parent)))
        before = cast(Text, after.nextSibling if after else parent.lastChild)
        cast(Text, parent.lastChild).data = "\n" + _indent_of(parent)
        parent.insertBefore(self._document.createTextNode("\n" + indent), before)
        return parent.insertBefore(new, before)

    def _element_at(self, entry: Element, path: str) -> Element:
        """Return the element that has a path, after adding what is missing of it."""
        element = entry
        for tag in path.split("/"):
            found = next((child for child in _children(element) if child.tagName == tag), None)
            if not found and not _PATH.fullmatch(path):
                raise UsageError(f"{path} is no tag's path. Write one such as FrameworkDependent/Mean.")
            element = found or self._insert(element, self._document.createElement(tag), None)
        return element

    def _fill(self, entry: Element, values: Mapping[str, str]) -> None:
        for path, value in values.items():
            if _NOT_IN_XML.search(value):
                raise UsageError(f"the value of {path} has a control character, which XML cannot hold.")
            element = self._element_at(entry, path)
            if _text_of(element) != value:
                for node in [node for node in element.childNodes if isinstance(node, Text)]:
                    element.removeChild(node)
                element.appendChild(self._document.createTextNode(value))

    def set(self, number: int, values: Mapping[str, str]) -> None:
        self._fill(self._entry(number), values)

    def add(self) -> None:
        entry = self._insert(self._root, self._document.createElement(self._layout.entry), None)
        self._fill(entry, self._layout.values)

    def _copy(self, entry: Element) -> Element:
        return self._insert(self._root, cast(Element, entry.cloneNode(deep=True)), entry)

    def copy(self, number: int) -> None:
        self._copy(self._entry(number))

    def remove(self, number: int) -> None:
        entry = self._entry(number)
        if isinstance(entry.previousSibling, Text) and _is_blank(entry.previousSibling):
            self._root.removeChild(entry.previousSibling)
        self._root.removeChild(entry)

    def split(self, number: int) -> None:
        """Make an entry of each combination of values such as `1;2;4`, as DLI's configuration maker does."""
        entry = self._entry(number)
        varied = {
            path: [part.strip() for part in value.split(";") if part.strip()] or [""]
            for path, value in self.entries()[number].items()
            if path.startswith("Framework") and ";" in value
        }
        for count, values in enumerate(product(*varied.values())):
            if count >= _MOST_COMBINATIONS:
                raise UsageError(f"these values make over {_MOST_COMBINATIONS:,} tests. Give fewer.")
            entry = self._copy(entry) if count else entry
            self._fill(entry, dict(zip(varied, values, strict=True)))
