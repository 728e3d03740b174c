"""Sweeps' and hosts' files as editors save them, or as they are pasted from a web page."""

from pathlib import Path

import pytest

from dlio.compat.sweeps import SWEEP_TRANSLATORS
from dlio.errors import UsageError
from dlio.study.launch.hosts import read_hosts
from dlio.study.sweep.config import load_sweep

DECLARATION = '<?xml version="1.0" encoding="utf-8"?>\n'
FILES = {
    "sweep.yaml": "# Größe\nparameters:\n  note: größe\nvariables:\n  reader.batch_size: [1, 2]\n",
    "sweep.json": '{\n  "parameters": {"note": "größe"},\n  "variables": {"reader.batch_size": [1, 2]}\n}\n',
    "tests.xml": DECLARATION
    + "<Tests>\n  <Test><Model><Name>größe</Name></Model><Run><IterationCount>1</IterationCount>\n"
    + "  <InferenceFramework>ONNX Runtime</InferenceFramework></Run></Test>\n</Tests>\n",
    "hosts.txt": "# Größe\none, two\nthree\n",
    "hosts.xml": DECLARATION
    + "<Computers>\n  <Computer><IP>one</IP><DownloadFolder>größe</DownloadFolder></Computer>\n</Computers>\n",
}
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "no-break": lambda text: text.replace(" ", "\xa0").encode(),
}


def read(name, data):
    Path(name).write_bytes(data)
    if name.startswith("hosts"):
        warnings = []
        return read_hosts(name, SWEEP_TRANSLATORS.read_xml_hosts, warnings), warnings
    return load_sweep(name, SWEEP_TRANSLATORS)


@pytest.mark.parametrize("name", FILES)
def test_each_gives_what_the_clean_file_does(name):
    clean, _ = read(name, FILES[name].encode())
    assert ("three" if name == "hosts.txt" else "größe") in repr(clean)
    for how, saved in SAVED.items():
        content, warnings = read(name, saved(FILES[name]))
        assert content == clean, how
        assert ["no-break spaces, the first in line" in text for text in warnings] == [True] * (how == "no-break")


def test_xml_in_another_code_page_is_refused_and_not_misread():
    text = FILES["hosts.xml"].replace("utf-8", "windows-1251")
    with pytest.raises(UsageError, match=r"declares the encoding windows-1251\. Save it as UTF-8"):
        read("hosts.xml", text.replace("größe", "диск").encode("cp1251"))
    (host,), _ = read("hosts.xml", text.replace("größe", "disk").encode("cp1251"))
    assert host.folder == "disk"
