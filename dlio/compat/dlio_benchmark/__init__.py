"""DLIO, whose package is named `dlio_benchmark`: its command lines, workload files and summary.json."""
