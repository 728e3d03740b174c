"""The numbers of ranks that a workload's model can be spread over."""

from dlio.phases.checkpoint.dcp_layout import layout_of
from dlio.phases.checkpoint.layout import MLPERF
from dlio.workload import Workload


def ranks_that_fit(workload: Workload, ranks: int) -> int:
    """Return `ranks`, or the nearest number that the model can be spread over."""
    if workload.workflow.model_load:
        ranks = workload.model.parallelism.ranks_that_fit(ranks)
    return layout_of(workload, ranks).ranks if workload.workflow.checkpoint else ranks


def ranks_needed(workload: Workload, least: int) -> int:
    """Return the ranks to plan for where no number is given: `least`, unless the model is spread over others."""
    model = workload.model
    if workload.workflow.model_load:
        least = model.parallelism.ranks_that_fit(least)
    if not workload.workflow.checkpoint or not model.sized or workload.checkpoint.mode == "subset":
        return least
    full = MLPERF.get(model.name or "")
    return layout_of(workload, max(least, model.parallelism.replica_ranks * (full.data if full else 1))).ranks
