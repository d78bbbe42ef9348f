"""With this folder on PYTHONPATH, each Python process has STAND_IN_CUDA_DEVICES devices."""

import os

import stand_in_cuda

stand_in_cuda.install(int(os.environ.get("STAND_IN_CUDA_DEVICES", 1)))
