"""What an H100's and a TPU v5e's compilers make of our steps. Run `make accelerators`.

Neither device is needed, and nothing is run: every figure is a count from a compiled program.
"""

import os

# These must be set before JAX is imported. Without TPU_SKIP_MDS_QUERY, libtpu would ask a cloud's
# metadata server which TPU it is on.
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_LOG_DIR="disabled",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)
