"""Settings that all tests share."""

import os

from hypothesis import settings

# Deterministic and fast. There is no deadline, because the first call of a kernel compiles it.
settings.register_profile("seeded", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("seeded")

# The test workers already occupy every core, and idle BLAS threads would busy-wait on them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
