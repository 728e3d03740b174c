"""The workload: its keys, and how files and overrides become one frozen value."""

from dlio.workload.loading import Parameters, WorkloadDialect, load_workload
from dlio.workload.lookup import preset_names, preset_summary
from dlio.workload.schema import Workload

__all__ = ["Parameters", "Workload", "WorkloadDialect", "load_workload", "preset_names", "preset_summary"]
