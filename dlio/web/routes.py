"""The addresses that the page calls. Each takes a JSON object, hands it to another module, and answers with JSON."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Literal, TypeVar

from flask import Blueprint, Response, current_app, request
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import BadRequest

import dlio
from dlio.documents import Json
from dlio.errors import UsageError
from dlio.redaction import redact, redact_text
from dlio.report.formatting import FIGURES
from dlio.web import dli_forms, key_forms, launching, previews, reports, starting, watching
from dlio.web.documents import list_documents
from dlio.web.drafts import ConflictError, Draft, Drafts
from dlio.web.folder import is_inside
from dlio.web.guards import report_address
from dlio.web.jobs import Jobs, summary
from dlio.web.labels import set_labels
from dlio.web.results import ResultList
from dlio.web.subcommands import Commands
from dlio.workload.lookup import preset_names, preset_summary

blueprint = Blueprint("routes", __name__)

_Body = TypeVar("_Body", bound=BaseModel)


class ServedFolder:
    """The served folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.drafts = Drafts(root)
        self.jobs = Jobs(root)
        self.results = ResultList(root)
        self.reports = reports.Reports()


def _served() -> ServedFolder:
    served: ServedFolder = current_app.extensions["dlio"]
    return served


def _commands() -> Commands:
    is_abandoned: Callable[[], bool] = request.environ.get("waitress.client_disconnected", bool)
    jobs = _served().jobs
    return Commands(_served().root, is_abandoned, lambda: bool(jobs.held_locks()))


def _body(model: type[_Body]) -> _Body:
    try:
        return model.model_validate(request.get_json())
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadRequest(f"bad request: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None


def _already_masked(document: Json) -> Response:
    return Response(json.dumps(document), mimetype="application/json")


def answer(document: Json) -> Response:
    return _already_masked(redact(document))


@blueprint.get("/")
def index() -> Response:
    return current_app.send_static_file("index.html")


@blueprint.get("/theme.css")
def theme() -> Response:
    return Response(resources.files("dlio.report").joinpath("templates/theme.css").read_text(), mimetype="text/css")


@blueprint.get("/api/about")
def about() -> Response:
    """What does not change while the server runs."""
    return _already_masked(
        {
            "version": dlio.__version__,
            "folder": redact_text(str(_served().root)),
            "presets": [{"name": name, "summary": preset_summary(name)} for name in preset_names()],
            "fields": key_forms.catalogue(),
            "figures": {key: figure._asdict() for key, figure in FIGURES.items()},
        }
    )


@blueprint.get("/api/files")
def files() -> Response:
    served = _served()
    warnings: list[str] = []
    edited = [draft for draft in served.drafts.all() if draft.is_edited]
    return answer(
        {
            "files": [{"name": name, "kind": kind} for name, kind in list_documents(served.root, warnings)],
            "warnings": warnings,
            "drafts": [{"id": draft.id, "name": draft.name, "kind": draft.kind} for draft in edited],
        }
    )


@blueprint.get("/api/dli-lists")
def dli_lists() -> Response:
    return answer(dli_forms.listed_entries(_served().root))


class _Source(BaseModel):
    source: Literal["preset", "file", "dataset", "imitation", "trace", "workload", "nothing"]
    name: str
    anyway: bool = False


@blueprint.post("/api/drafts")
def begin_draft() -> Response:
    body = _body(_Source)
    drafts = _served().drafts
    if not body.name.strip():
        raise UsageError("give a path.")
    if body.source in ("dataset", "imitation", "trace") and not body.anyway and _commands().job_is_running():
        raise ConflictError("A run is being measured. Reading these files now could disturb it.")
    starters: dict[str, Callable[[], Draft]] = {
        "preset": lambda: starting.from_preset(drafts, body.name),
        "file": lambda: drafts.open(body.name),
        "dataset": lambda: starting.from_dataset(drafts, _commands(), body.name.strip()),
        "imitation": lambda: starting.from_imitation(drafts, _commands(), body.name.strip()),
        "trace": lambda: starting.from_trace(drafts, _commands(), body.name.strip()),
        "workload": lambda: starting.sweep_of(_served().root, drafts, drafts.read(body.name)),
        "nothing": lambda: starting.from_nothing(drafts, body.name),
    }
    return answer({"id": starters[body.source]().id})


def _view(draft: Draft) -> Json:
    """Return a draft as the page shows it. Its secrets are masked with tags, by which they come back."""
    served = _served()
    view = {
        "id": draft.id,
        "kind": draft.kind,
        "name": draft.name,
        "text": draft.masks.in_file(draft.text),
        "revision": draft.revision,
        "options": {key: draft.masks.in_value(key, text) for key, text in draft.options.items()},
        "notes": redact(draft.notes),
        "has_file": bool(draft.digest),
        "is_edited": draft.is_edited,
        "is_saved": served.drafts.is_saved(draft),
    }
    try:
        view["form"] = dli_forms.form(draft) if draft.is_xml else key_forms.form(served.root, draft)
    except UsageError as error:
        view["error"] = str(error)
    try:
        view["command"] = redact(launching.shown_command(draft))
    except UsageError as error:
        view["command_error"] = str(error)
    return view


@blueprint.get("/api/drafts/<draft_id>")
def show_draft(draft_id: str) -> Response:
    with _served().drafts.editing(draft_id) as draft:
        _served().drafts.catch_up(draft)
        return _already_masked(_view(draft))


class _ListedEntry(BaseModel):
    group: Literal["Model", "Dataset"]
    file: str
    number: int


class _Edit(BaseModel):
    action: Literal["text", "options", "set", "add", "add_tag", "take", "copy", "remove", "split"]
    text: str = ""
    values: dict[str, str] = {}
    entry: int = 0
    listed: _ListedEntry | None = None
    base: str | None = None  # the revision that a text was typed into
    revision: str | None = None  # the page's name for all that it has typed since


def _apply(draft: Draft, edit: _Edit) -> None:
    if edit.action == "text":
        if edit.base is not None and draft.revision not in (edit.base, edit.revision):
            raise UsageError("the text has changed meanwhile, as in another tab. Copy what you typed, and reload.")
        draft.text = draft.masks.restore(edit.text)
    elif edit.listed and draft.kind == "tests":
        dli_forms.take(_served().root, draft, edit.entry, edit.listed.group, edit.listed.file, edit.listed.number)
    elif edit.action == "options":
        draft.options |= {key: draft.masks.restore(edit.values[key]) for key in launching.OPTIONS if key in edit.values}
    elif draft.is_xml:
        dli_forms.edit(draft, edit.action, edit.entry, edit.values)
    else:
        for key, text in edit.values.items():
            key_forms.set_value(draft, key, text)


@blueprint.post("/api/drafts/<draft_id>")
def edit_draft(draft_id: str) -> Response:
    """Half-typed text is often refused, so a refusal is a part of the answer."""
    edit = _body(_Edit)
    with _served().drafts.editing(draft_id) as draft:
        refusal = None
        before = draft.text
        try:
            _apply(draft, edit)
        except UsageError as error:
            refusal = str(error)
        if draft.text != before:
            draft.revision = edit.revision or os.urandom(8).hex()
        return _already_masked(_view(draft) | {"refusal": refusal})


@blueprint.delete("/api/drafts/<draft_id>")
def discard_draft(draft_id: str) -> Response:
    _served().drafts.discard(draft_id)
    return answer({})


@blueprint.get("/api/drafts/<draft_id>/preview")
def preview_draft(draft_id: str) -> Response:
    return answer(previews.preview(_commands(), _served().drafts.read(draft_id), is_asked=False))


@blueprint.post("/api/drafts/<draft_id>/preview")
def preview_draft_anyway(draft_id: str) -> Response:
    """The user has asked for a plan that was held back. The stores that it names need no further asking."""
    with _served().drafts.editing(draft_id) as draft, suppress(UsageError):  # The preview tells of the mistake.
        draft.stores = previews.stores_of(_served().root, draft)
    return answer(previews.preview(_commands(), draft, is_asked=True))


class _Saving(BaseModel):
    name: str
    replace: bool = False


@blueprint.post("/api/drafts/<draft_id>/save")
def save_draft(draft_id: str) -> Response:
    body = _body(_Saving)
    drafts = _served().drafts
    with drafts.editing(draft_id) as draft:
        drafts.save(draft, body.name.strip(), replace=body.replace)
        return _already_masked(_view(draft))


@blueprint.post("/api/drafts/<draft_id>/run")
def run_draft(draft_id: str) -> Response:
    served = _served()
    return answer({"id": launching.start_draft(served.root, served.jobs, served.drafts.read(draft_id)).id})


class _Mix(BaseModel):
    sources: list[str]
    ranks: list[str]
    duration: str
    keys: str = ""


@blueprint.post("/api/mixes")
def run_mix() -> Response:
    body = _body(_Mix)
    served = _served()
    job = launching.start_mix(served.root, served.jobs, body.sources, body.ranks, body.duration, body.keys)
    return answer({"id": job.id})


@blueprint.get("/api/jobs")
def list_jobs() -> Response:
    return _already_masked({"jobs": _served().jobs.summaries()})


class _Offsets(BaseModel):
    log: int = 0
    live: dict[str, int] = {}


@blueprint.post("/api/jobs/<job_id>/news")
def job_news(job_id: str) -> Response:
    offsets = _body(_Offsets)
    served = _served()
    job, state, phase = served.jobs.read(job_id)
    has_ended = phase not in ("waiting", "running", "stopping")
    log, log_offset = watching.log_since(served.root, served.jobs.folder(job_id), offsets.log, has_ended=has_ended)
    news = {
        "job": summary(job, state, phase),
        "log": log,
        "log_offset": log_offset,
        "live": watching.live_since(served.root, job, state, offsets.live),
        "is_outside": not is_inside(served.root, job.output),
        "result": watching.outcome(served.root, job, served.results) if has_ended and state.started else None,
    }
    return _already_masked(news)


@blueprint.post("/api/jobs/<job_id>/stop")
def stop_job(job_id: str) -> Response:
    _served().jobs.stop(job_id)
    return answer({})


@blueprint.get("/api/results")
def list_results() -> Response:
    served = _served()
    warnings: list[str] = []
    return _already_masked({"results": served.results.below(served.root, warnings), "warnings": warnings})


class _Paths(BaseModel):
    paths: list[str]


class _Page(_Paths):
    theme: Literal["auto", "light", "dark"] = "auto"


class _Labels(_Paths):
    labels: dict[str, str]


@blueprint.post("/api/labels")
def label_results() -> Response:
    body = _body(_Labels)
    set_labels(_served().root, body.paths, body.labels)
    return answer({})


@blueprint.post("/api/reports")
def make_page() -> Response:
    body = _body(_Page)
    page = reports.report(_commands(), body.paths, "html")
    page = page.replace(b"<html ", f'<html data-theme="{body.theme}" '.encode(), 1)
    return _already_masked({"address": report_address(_served().reports.add(page))})


@blueprint.post("/api/downloads/<any(html, csv):form>")
def download(form: Literal["html", "csv"]) -> Response:
    return Response(reports.report(_commands(), _body(_Paths).paths, form), mimetype="application/octet-stream")


@blueprint.post("/api/comparisons")
def compare() -> Response:
    paths = _body(_Paths).paths
    if len(paths) != 2:
        raise UsageError("choose two results to compare.")
    return answer(reports.compare(_commands(), *paths))
