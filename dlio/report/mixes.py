"""Makes records of the runs that a `mix.json` holds."""

from pathlib import Path

from dlio.errors import UsageError
from dlio.report.record import RunRecord, numbers
from dlio.report.results import from_result
from dlio.results.loading import parse_model, parse_result
from dlio.results.models.mix import MixResult, Tenant
from dlio.results.models.run import SCHEMA
from dlio.units import format_rate, format_seconds

# A tenant is judged by those that its results have. The first of each kind is its headline.
THROUGHPUTS = {
    "train.samples_per_second": "Samples",
    "kv_cache.requests_per_second": "Requests",
    "model_load.bytes_per_second": "Model read",
    "checkpoint.write_bytes_per_second": "Checkpoints",
    "checkpoint.read_bytes_per_second": "Restores",
}
P99S = {
    "io.read_seconds.p99": "Read p99",
    "kv_cache.first_token_seconds.p99": "First token p99",
    "kv_cache.load_seconds.p99": "Prefix load p99",
    "model_load.read_seconds.p99": "Read p99",
    "checkpoint.write_request_seconds.p99": "Write p99",
    "checkpoint.read_request_seconds.p99": "Restore read p99",
}


def _amount(key: str, value: float) -> str:
    if key.endswith(".p99"):
        return format_seconds(value)
    return format_rate(value) if key.endswith("bytes_per_second") else f"{value:,.1f}/s"


def slowdown_rows(tenant: Tenant) -> list[list[str]]:
    """Return for each of a tenant's figures its title, its values alone and together, and its slowdown."""
    return [
        [
            (THROUGHPUTS | P99S).get(figure.key, figure.key),
            _amount(figure.key, figure.alone),
            _amount(figure.key, figure.together),
            f"{figure.slowdown_percent:,.1f}%",
        ]
        for figure in (*tenant.throughputs, *tenant.p99s)
    ]


def is_mix(document: object) -> bool:
    """Return whether parsed JSON is meant as the result of `dlio mix`, be it damaged or of another version."""
    return isinstance(document, dict) and {"schema", "tenants"} <= document.keys()


def from_mix(path: Path, document: object) -> list[RunRecord]:
    """Return each tenant's run alone, and its run together, which has its slowdowns."""
    assert isinstance(document, dict)
    if document["schema"] != SCHEMA:
        raise UsageError(f"{path} has schema {document['schema']!r}, and this dlio reads {SCHEMA}. Upgrade dlio.")
    mix = parse_model(MixResult, document, path)
    records = []
    for tenant in mix.tenants:
        for stage, result in (("alone", tenant.alone), ("together", tenant.together)):
            if result is None:
                continue
            record = from_result(path, parse_result(result, path))
            record.path = f"{path}:{tenant.name}:{stage}"
            record.labels["mix.file"] = str(path)
            record.settings |= {"mix.tenant": tenant.name, "mix.stage": stage}
            if stage == "together":
                record.settings["mix.neighbours"] = ",".join(one.name for one in mix.tenants if one is not tenant)
                own = ("slowdown_percent", "p99_slowdown_percent", "overlap_percent")
                record.figures |= numbers({name: getattr(tenant, name) for name in own}, "mix.")
                record.slowdowns = slowdown_rows(tenant)
            records.append(record)
    of_runs = tuple(f"{tenant.name}{mark}" for tenant in mix.tenants for mark in (": ", ", alone: ", ", together: "))
    for record in records:
        record.warnings += [f"{path}: {text}" for text in mix.warnings if not text.startswith(of_runs)]
    return records
