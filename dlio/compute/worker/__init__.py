"""Runs an executor in a process of its own, under another Python.

In dlio, `client.py` stands in for the executor, and `process.py` starts, watches and ends the process. The worker runs
`main.py` and then `server.py`, which passes each call to the real executor. `channel.py` carries the calls.
"""
