"""Traces of real jobs: one model in memory, and the files that it is read from and written to.

`dlio.meters.trace` is something else: the spans of dlio's own run, for Perfetto.
"""
