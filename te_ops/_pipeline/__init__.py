"""Runs the compiler passes.

`trace` traces an op and lowers it, which is all that a cache key needs. `passes` fuses, schedules
and generates code, and `package` makes an artifact of that. `observers` see each pass's result.
"""
