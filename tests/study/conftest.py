import json

import pytest

from tests.support import command, this_process


@pytest.fixture
def cli():
    """Run a command in this process, which has its frameworks loaded. Return its document, or its text."""

    def run(*words, status=0, as_json=True):
        if as_json:
            return json.loads(command(*words, "--json", status=status, via=this_process).stdout)
        done = command(*words, status=status, via=this_process)
        return done.stdout + done.stderr

    return run
