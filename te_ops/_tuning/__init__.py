"""Autotuning, which is public as `te_ops.tune` and on the command line.

From the top: `_tune` shares a budget among `_jobs`, and `_kernel` takes one job's fused groups in
turn. For a `_group`, `_search` proposes points of its `_space`, `_trials` has them built and timed
(`_measure`), and `_verdict` picks the winner. Candidates run at `_stations`, each of which is a
`_worker` process on this machine or behind an `_rpc` server.
"""
