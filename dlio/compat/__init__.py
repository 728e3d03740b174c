"""Translation between dlio and the tools whose commands and files it accepts: DLIO, DLBS and DLI.

The packages below this one take a translator as a parameter, and never import it. There are three:
`dlio_benchmark.workloads.DIALECT` for workloads, `sweeps.SWEEP_TRANSLATORS` and `records.RECORD_TRANSLATOR`.
"""
