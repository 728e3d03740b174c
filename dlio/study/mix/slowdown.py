"""What a tenant's neighbours cost it."""

from collections.abc import Iterator, Sequence

from dlio.report.mixes import P99S, THROUGHPUTS
from dlio.report.record import dig, number
from dlio.results.models.mix import MixedFigure, Tenant


def _figures(tenant: Tenant, keys: Sequence[str], *, are_rates: bool) -> Iterator[MixedFigure]:
    for key in keys:
        alone = number(dig(tenant.alone, key))
        together = number(dig(tenant.together, key))
        if alone and together is not None:
            loss = alone - together if are_rates else together - alone
            yield MixedFigure(key=key, alone=alone, together=together, slowdown_percent=100 * loss / alone)


def add_slowdowns(tenant: Tenant) -> None:
    """Fill in what follows from its two results."""
    tenant.throughputs = list(_figures(tenant, list(THROUGHPUTS), are_rates=True))
    tenant.p99s = list(_figures(tenant, list(P99S), are_rates=False))
    tenant.slowdown_percent = tenant.throughputs[0].slowdown_percent if tenant.throughputs else None
    tenant.p99_slowdown_percent = tenant.p99s[0].slowdown_percent if tenant.p99s else None
