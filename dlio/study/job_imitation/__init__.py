"""For `dlio imitate`: the workload that loads storage as a traced job did.

    trace -> observation.py (what the job did) -> workload.py (the keys that do the same) -> check.py

Nothing here looks at the job's files, and no name of theirs reaches the workload.
"""
