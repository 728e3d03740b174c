"""Lets sweeps take DLBS's parameters and DLI's XML, and write DLBS's logs and DLI's table."""

from dlio.compat.dlbs.logs import DlbsLog
from dlio.compat.dlbs.parameters import DlbsParameters
from dlio.compat.dli.hosts_xml import read_computers
from dlio.compat.dli.table import DliTable
from dlio.compat.dli.tests_xml import read_tests
from dlio.compat.dlio_benchmark.workloads import DIALECT
from dlio.study.sweep.translators import SweepTranslators


class _Parameters(DlbsParameters):
    """DLBS's parameters, and the `dli.*` labels that DLI's tests are given."""

    def __init__(self) -> None:
        super().__init__()
        self.title_names = (*self.title_names, "dli.model")

    def is_known(self, name: str) -> bool:
        return super().is_known(name) or name.startswith("dli.")


SWEEP_TRANSLATORS = SweepTranslators(
    workload=DIALECT,
    parameters=_Parameters(),
    new_log_format=DlbsLog,
    table=DliTable(),
    read_xml_sweep=read_tests,
    read_xml_hosts=read_computers,
)
