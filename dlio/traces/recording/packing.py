"""Turns the parts of a recording into its one file."""

from dlio.atomic import replacing
from dlio.errors import DlioError
from dlio.traces.account import Account
from dlio.traces.recording.assembly import Assembly
from dlio.traces.recording.parts import Parts
from dlio.traces.stored import Tables, write_trace


def tables_of(assembly: Assembly) -> Tables:
    tables = Tables(assembly.files, assembly.threads, assembly.account)
    if not assembly.account.is_anonymous:
        return tables
    from dlio.traces.anonymous import anonymised

    return anonymised(tables)


def pack(parts: Parts) -> Account:
    """Write FILE, and remove the parts. If that fails they stay, and FILE can still be read."""
    assembly = Assembly(parts)
    tables = tables_of(assembly)
    with replacing(parts.output) as out:
        write_trace(out, tables, assembly.most_events, assembly.blocks())
        if parts.output.exists() and not parts.is_unfinished():
            raise DlioError(f"{parts.output} was written to during the recording, so it is left as it is.")
    parts.remove()
    return tables.account
