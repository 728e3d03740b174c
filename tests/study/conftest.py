import json
import signal

import pytest

from dlio.cli import main
from dlio.meters.progress import log


@pytest.fixture
def cli(capsys):
    """Run a command in this process, which has its frameworks loaded. Return its document, or its text."""

    def run(*words, status=0, as_json=True):
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        lines = log.handlers[:]
        level = log.level
        capsys.readouterr()
        try:
            ended = main([*map(str, words), *["--json"] * as_json])
        finally:
            log.handlers[:] = lines
            _ = log.setLevel(level)
            for number, handler in handlers.items():
                signal.signal(number, handler)
        out, err = capsys.readouterr()
        assert ended == status, err
        return json.loads(out) if as_json else out + err

    return run
