"""A program's own loop over Loaders, with the keys that it is given. `two` opens two at once."""

import sys

import dlio

way, *keys = sys.argv[1:]
workload = dlio.load_workload(None, dict(key.split("=") for key in keys))
try:
    for epoch in range(3):
        with dlio.Loader(workload, epoch) as loader:
            if way == "two":
                dlio.Loader(workload, epoch)
            list(loader)
except dlio.DlioError as error:
    print(f"{error}\n", end="", flush=True)
    if way == "raise":
        raise
