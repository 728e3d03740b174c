"""obstore's threads do not survive a fork, and its calls in the child would wait for them for ever."""

import os
import sys

obstore_is_lost = False


def _forked() -> None:
    global obstore_is_lost
    obstore_is_lost = "obstore" in sys.modules


os.register_at_fork(after_in_child=_forked)
