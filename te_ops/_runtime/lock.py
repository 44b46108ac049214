"""One lock for building and linking, which a fork waits for.

A child forked in the middle of either would inherit LLVM's own locks, held by nobody.
"""

import os
import threading

LOCK = threading.RLock()

os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
