"""DLBS's three reports, as pivot tables: by batch size, of weak scaling and of strong scaling."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from dlio.report.formatting import spell
from dlio.report.record import THROUGHPUT, RunRecord, number
from dlio.report.tables import Table, pivot

# The keys of the rows, and that of the columns.
REPORTS = {
    "regular": (["model.name", "device_type"], "reader.batch_size"),
    "weak": (["model.name", "reader.batch_size"], "accelerators"),
    "strong": (["model.name", "effective_batch"], "accelerators"),
}


def dlbs_report(records: Sequence[RunRecord], name: str, ignored: Collection[str]) -> tuple[list[Table], list[str]]:
    (times, rates), warnings = pivot(records, *REPORTS[name], ["batch_seconds", THROUGHPUT], ignored)
    tables = [replace(times, title="Batch time (milliseconds)"), replace(rates, title="Throughput (samples a second)")]
    if name == "regular":
        return tables, warnings
    # Throughput is the effective batch over its time, so this is t1 / tN when weak, and t1 / (N tN) when strong.
    sizes = [number(count) for count in rates.columns]
    speedups = [[rate / row[0] if rate and row[0] else None for rate in row] for row in rates.values]
    efficiencies = [
        [
            100 * gain * sizes[0] / size if gain and size and sizes[0] else None
            for gain, size in zip(row, sizes, strict=True)
        ]
        for row in speedups
    ]
    base = f"against {spell(rates.columns[0])} {'accelerator' if sizes[0] == 1 else 'accelerators'}"
    tables.append(replace(rates, title=f"Speedup, {base}", values=speedups))
    return [*tables, replace(rates, title=f"Efficiency (%), {base}", values=efficiencies)], warnings
