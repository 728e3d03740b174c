"""Makes records of the runs that a `mix.json` holds."""

from pathlib import Path

from dlio.errors import UsageError
from dlio.report.record import RunRecord, numbers
from dlio.report.results import from_result
from dlio.results.loading import parse_model, parse_result
from dlio.results.models.mix import MixResult
from dlio.results.models.run import SCHEMA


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
            record.settings |= {"mix.tenant": tenant.name, "mix.stage": stage}
            if stage == "together":
                record.settings["mix.neighbours"] = ",".join(one.name for one in mix.tenants if one is not tenant)
                own = ("slowdown_percent", "p99_slowdown_percent", "overlap_percent")
                record.figures |= numbers({name: getattr(tenant, name) for name in own}, "mix.")
            records.append(record)
    of_runs = tuple(f"{tenant.name}{mark}" for tenant in mix.tenants for mark in (": ", ", alone: ", ", together: "))
    for record in records:
        record.warnings += [f"{path}: {text}" for text in mix.warnings if not text.startswith(of_runs)]
    return records
