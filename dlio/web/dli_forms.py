"""The form of one of DLI's files: a list of entries, each with a field for every tag."""

from contextlib import suppress
from pathlib import Path
from typing import cast

from dlio.compat.dli.editing import FRAMEWORK, FRAMEWORK_TAGS, LAYOUTS, DliFile, Kind
from dlio.documents import Json
from dlio.encoding import decode_text
from dlio.errors import UsageError
from dlio.models import zoo
from dlio.redaction import is_secret_name, redact
from dlio.web.documents import list_documents, read_document
from dlio.web.drafts import Draft
from dlio.web.folder import inside

# By the last part of a tag's path, or by the whole of it.
_HELP = {
    "Model/Name": "With no `ModelPath`, one of the built-in networks.",
    "ModelPath": "A model's file, or a folder that holds `Name.xml` or `Name.onnx`.",
    "Dataset/Path": "Only a label: the input is synthetic, as DLI times inference from memory.",
    "InferenceFramework": "dlio skips a test of a framework that it lacks.",
    "BatchSize": "For several tests at once, write values such as `1;8;32` here or below.",
    "IterationCount": "The batches that are timed.",
    "TestTimeLimit": "In minutes. 0 is none.",
    "AsyncRequestCount": "Inferences in flight at once, in the mode `async`.",
    "IP": "The host's name or address, with `:PORT` if SSH has another.",
    "Password": "Kept for DLI. dlio logs in with your SSH keys.",
    "DownloadFolder": "Where dlio is installed and works on that host.",
    "DatasetFolder": "A container sees it as `/media/datasets`.",
    "ModelFolder": "A container sees it as `/media/models`.",
    "Benchmark/Config": "This host's tests, if the sweep names none.",
}
_SUGGESTIONS = {
    "InferenceFramework": list(FRAMEWORK_TAGS),
    "Precision": ["FP32", "FP16", "INT8"],
    "Device": ["CPU", "GPU", "NVIDIA_GPU", "NPU"],
    "Mode": ["sync", "async"],
    "Executor": ["host_machine", "docker_container"],
    "OS": ["Linux"],
}


def _file(draft: Draft) -> DliFile:
    return DliFile(draft.text, draft.name, cast(Kind, draft.kind))


def _paths_of(file: DliFile, entry: int) -> list[str]:
    return [path for values in file.entries()[entry : entry + 1] for path in values]


def _listed(root: Path, name: str, kind: Kind) -> list[dict[str, str]]:
    return DliFile(decode_text(read_document(inside(root, name))), name, kind).entries()


def take(root: Path, draft: Draft, entry: int, group: str, name: str, number: int) -> None:
    """Copy an entry of the list `name` into a test's Model or Dataset. The page has it only without its secrets."""
    listed = _listed(root, name, "models" if group == "Model" else "datasets")
    if not 0 <= number < len(listed):
        raise UsageError(f"{name} has changed. Reload the page.")
    edit(draft, "set", entry, {f"{group}/{path}": text for path, text in listed[number].items()})


def edit(draft: Draft, action: str, entry: int, values: dict[str, str]) -> None:
    file = _file(draft)
    before = file.text()
    if action == "set":
        file.set(entry, {path: draft.masks.restore(text.strip()) for path, text in values.items()})
    elif action == "add_tag":
        if taken := values.keys() & _paths_of(file, entry):
            raise UsageError(f"this entry has {', '.join(taken)} already.")
        file.set(entry, dict.fromkeys(values, ""))
    elif action == "add":
        file.add()
    elif action in ("copy", "remove", "split"):
        getattr(file, action)(entry)
    else:
        raise UsageError(f"{action} is no edit.")
    if file.text() != before:
        draft.text = file.text()


def _field(path: str) -> Json:
    tag = path.rpartition("/")[2]
    return {
        "help": _HELP.get(path) or _HELP.get(tag, ""),
        "suggestions": list(zoo.names()) if path == "Model/Name" else _SUGGESTIONS.get(tag, []),
        "secret": is_secret_name(tag),
    }


def form(draft: Draft) -> Json:
    """Return the entries. Each also has, empty, the tags that it could have."""
    layout = LAYOUTS[cast(Kind, draft.kind)]
    entries = []
    for values in _file(draft).entries():
        usual = [*layout.values, *FRAMEWORK_TAGS.get(values.get(FRAMEWORK, "").replace("_", " "), ())]
        paths = dict.fromkeys([*values, *usual])
        tags = [path for path in paths if not any(other.startswith(f"{path}/") for other in paths)]
        tags = [path for path in tags if path != "FrameworkDependent"]
        entries.append({path: draft.masks.in_value(path.replace("/", "."), values.get(path, "")) for path in tags})
    paths = dict.fromkeys(path for entry in entries for path in entry)
    return {"noun": layout.entry.lower(), "entries": entries, "fields": {path: _field(path) for path in paths}}


def listed_entries(root: Path) -> dict[str, list[Json]]:
    """Return the models and the datasets of the folder's lists, for a test to take."""
    found: dict[str, list[Json]] = {"models": [], "datasets": []}
    for name, kind in list_documents(root, []):
        if kind in ("models", "datasets"):
            with suppress(UsageError, OSError):
                for number, values in enumerate(_listed(root, name, cast(Kind, kind))):
                    found[kind].append({"file": name, "number": number, "values": redact(values)})
    return found
