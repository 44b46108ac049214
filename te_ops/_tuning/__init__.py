"""Autotuning, which is public as `te_ops.tune` and on the command line.

From the top: `tune` shares a `budget` among `jobs`, and `kernel` takes one job's fused groups in
turn. For a `group`, `search` proposes points of its `space`, `trials` has them measured, and
`verdict` picks the winner. To `measure` a candidate, the `builder` compiles it, and one of the
`runners` checks and times it in a `worker` process, on this machine or over `rpc`.
"""
