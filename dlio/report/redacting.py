"""Masks the secrets in records. Other tools' logs may hold some, and so may the sweeps of dlio 0.1.0."""

from collections import defaultdict
from dataclasses import replace

from dlio.redaction import redact, redact_text, remember, tagged
from dlio.report.record import RunRecord, Value
from dlio.results.loading import redacted


def without_secrets(records: list[RunRecord]) -> list[RunRecord]:
    """Return masked copies. Runs that differ in a secret keep different settings, so they are not taken for repeats."""
    remember([(record.settings, record.labels) for record in records])
    masked = redact([(record.settings, record.labels, record.system, record.warnings) for record in records])
    secrets: dict[str, set[Value]] = defaultdict(set)
    for record, (settings, *_) in zip(records, masked, strict=True):
        for key, value in record.settings.items():
            if settings[key] != value:
                secrets[key].add(value)
    cleaned = []
    for record, (settings, labels, system, warnings) in zip(records, masked, strict=True):
        for key in secrets.keys() & settings.keys():
            if len(secrets[key]) > 1 or key in record.varied:
                settings[key] = tagged(settings[key], record.settings[key])
        if error := labels.get("error"):  # The error may be the last line that a user's script printed.
            labels["error"] = redact_text(str(error), foreign=True)
        result = redacted(record.result) if record.result else None
        cleaned.append(
            replace(record, settings=settings, labels=labels, system=system, warnings=warnings, result=result)
        )
    return cleaned
