"""The process that holds client sockets: application, authentication and metrics.

It imports neither torch nor transformers.
"""

import os

# There is already one front end per core, so spinning BLAS threads would only contend with them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
