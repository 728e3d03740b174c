"""The addresses that the page calls. Each takes a JSON object, hands it to another module, and answers with JSON."""

import json
from collections.abc import Callable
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
from dlio.web.commands import Commands
from dlio.web.documents import list_documents
from dlio.web.drafts import Draft, Drafts
from dlio.web.folder import is_inside
from dlio.web.guards import report_address
from dlio.web.jobs import Jobs, summary
from dlio.web.labels import set_labels
from dlio.web.results import ResultList
from dlio.workload.lookup import preset_names, preset_summary

blueprint = Blueprint("routes", __name__)

_Body = TypeVar("_Body", bound=BaseModel)


class Study:
    """The served folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.drafts = Drafts(root)
        self.jobs = Jobs(root)
        self.results = ResultList(root)
        self.reports = reports.Reports()


def _study() -> Study:
    study: Study = current_app.extensions["dlio"]
    return study


def _commands() -> Commands:
    is_abandoned: Callable[[], bool] = request.environ.get("waitress.client_disconnected", bool)
    return Commands(_study().root, is_abandoned, bool(_study().jobs.held_locks()))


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
            "folder": redact_text(str(_study().root)),
            "presets": [{"name": name, "summary": preset_summary(name)} for name in preset_names()],
            "fields": key_forms.catalogue(),
            "figures": {key: figure._asdict() for key, figure in FIGURES.items()},
        }
    )


@blueprint.get("/api/files")
def files() -> Response:
    study = _study()
    warnings: list[str] = []
    edited = [draft for draft in study.drafts.all() if draft.is_edited]
    return answer(
        {
            "files": [{"name": name, "kind": kind} for name, kind in list_documents(study.root, warnings)],
            "warnings": warnings,
            "drafts": [{"id": draft.id, "name": draft.name, "kind": draft.kind} for draft in edited],
        }
    )


@blueprint.get("/api/dli-lists")
def dli_lists() -> Response:
    return answer(dli_forms.listed_entries(_study().root))


class _Source(BaseModel):
    source: Literal["preset", "file", "dataset", "imitation", "trace", "workload", "nothing"]
    name: str


@blueprint.post("/api/drafts")
def begin_draft() -> Response:
    body = _body(_Source)
    drafts = _study().drafts
    if not body.name.strip():
        raise UsageError("give a path.")
    starters: dict[str, Callable[[], Draft]] = {
        "preset": lambda: starting.from_preset(drafts, body.name),
        "file": lambda: drafts.open(body.name),
        "dataset": lambda: starting.from_dataset(drafts, _commands(), body.name.strip()),
        "imitation": lambda: starting.from_imitation(drafts, _commands(), body.name.strip()),
        "trace": lambda: starting.from_trace(drafts, _commands(), body.name.strip()),
        "workload": lambda: starting.sweep_of(drafts, drafts.read(body.name)),
        "nothing": lambda: starting.from_nothing(drafts, body.name),
    }
    return answer({"id": starters[body.source]().id})


def _view(draft: Draft) -> Json:
    """Return a draft as the page shows it. Its secrets are masked with tags, by which they come back."""
    study = _study()
    view = {
        "id": draft.id,
        "kind": draft.kind,
        "name": draft.name,
        "text": draft.masks.in_file(draft.text),
        "options": {key: draft.masks.in_value(key, text) for key, text in draft.options.items()},
        "notes": redact(draft.notes),
        "has_file": bool(draft.digest),
        "is_edited": draft.is_edited,
        "is_saved": study.drafts.is_saved(draft),
    }
    try:
        view["form"] = dli_forms.form(draft) if draft.is_xml else key_forms.form(study.root, draft)
    except UsageError as error:
        view["error"] = str(error)
    try:
        view["command"] = redact(launching.shown_command(draft))
    except UsageError as error:
        view["command_error"] = str(error)
    return view


@blueprint.get("/api/drafts/<draft_id>")
def show_draft(draft_id: str) -> Response:
    with _study().drafts.editing(draft_id) as draft:
        return _already_masked(_view(draft))


class _Edit(BaseModel):
    action: Literal["text", "options", "set", "add", "copy", "remove", "split"]
    text: str = ""
    values: dict[str, str] = {}
    entry: int = 0


def _apply(draft: Draft, edit: _Edit) -> None:
    if edit.action == "text":
        draft.text = draft.masks.restore(edit.text)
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
    with _study().drafts.editing(draft_id) as draft:
        refusal = None
        try:
            _apply(draft, edit)
        except UsageError as error:
            refusal = str(error)
        return _already_masked(_view(draft) | {"refusal": refusal})


@blueprint.delete("/api/drafts/<draft_id>")
def discard_draft(draft_id: str) -> Response:
    _study().drafts.discard(draft_id)
    return answer({})


@blueprint.get("/api/drafts/<draft_id>/preview")
def preview_draft(draft_id: str) -> Response:
    return answer(previews.preview(_commands(), _study().drafts.read(draft_id)))


class _Saving(BaseModel):
    name: str
    replace: bool = False


@blueprint.post("/api/drafts/<draft_id>/save")
def save_draft(draft_id: str) -> Response:
    body = _body(_Saving)
    drafts = _study().drafts
    with drafts.editing(draft_id) as draft:
        drafts.save(draft, body.name.strip(), replace=body.replace)
        return _already_masked(_view(draft))


@blueprint.post("/api/drafts/<draft_id>/run")
def run_draft(draft_id: str) -> Response:
    study = _study()
    return answer({"id": launching.start_draft(study.root, study.jobs, study.drafts.read(draft_id)).id})


class _Mix(BaseModel):
    sources: list[str]
    ranks: list[str]
    duration: str
    keys: str = ""


@blueprint.post("/api/mixes")
def run_mix() -> Response:
    body = _body(_Mix)
    study = _study()
    job = launching.start_mix(study.root, study.jobs, body.sources, body.ranks, body.duration, body.keys)
    return answer({"id": job.id})


@blueprint.get("/api/jobs")
def list_jobs() -> Response:
    return _already_masked({"jobs": _study().jobs.summaries()})


class _Offsets(BaseModel):
    log: int = 0
    live: dict[str, int] = {}


@blueprint.post("/api/jobs/<job_id>/news")
def job_news(job_id: str) -> Response:
    offsets = _body(_Offsets)
    study = _study()
    job, state, phase = study.jobs.read(job_id)
    has_ended = phase not in ("waiting", "running", "stopping")
    log, log_offset = watching.log_since(study.root, study.jobs.folder(job_id), offsets.log, has_ended=has_ended)
    news = {
        "job": summary(job, state, phase),
        "log": log,
        "log_offset": log_offset,
        "live": watching.live_since(study.root, job, state, offsets.live),
        "is_outside": not is_inside(study.root, job.output),
        "result": watching.outcome(study.root, job, study.results) if has_ended and state.started else None,
    }
    return _already_masked(news)


@blueprint.post("/api/jobs/<job_id>/stop")
def stop_job(job_id: str) -> Response:
    _study().jobs.stop(job_id)
    return answer({})


@blueprint.get("/api/results")
def list_results() -> Response:
    study = _study()
    warnings: list[str] = []
    return _already_masked({"results": study.results.below(study.root, warnings), "warnings": warnings})


class _Paths(BaseModel):
    paths: list[str]


class _Page(_Paths):
    theme: Literal["auto", "light", "dark"] = "auto"


class _Labels(_Paths):
    labels: dict[str, str]


@blueprint.post("/api/labels")
def label_results() -> Response:
    body = _body(_Labels)
    set_labels(_study().root, body.paths, body.labels)
    return answer({})


@blueprint.post("/api/reports")
def make_page() -> Response:
    body = _body(_Page)
    page = reports.report(_commands(), body.paths, "html")
    page = page.replace(b"<html ", f'<html data-theme="{body.theme}" '.encode(), 1)
    return _already_masked({"address": report_address(_study().reports.add(page))})


@blueprint.post("/api/downloads/<any(html, csv):form>")
def download(form: Literal["html", "csv"]) -> Response:
    return Response(reports.report(_commands(), _body(_Paths).paths, form), mimetype="application/octet-stream")


@blueprint.post("/api/comparisons")
def compare() -> Response:
    paths = _body(_Paths).paths
    if len(paths) != 2:
        raise UsageError("choose two results to compare.")
    return answer(reports.compare(_commands(), *paths))
