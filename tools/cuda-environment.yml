# The CUDA toolkit that ./dev installs on a machine without one. These packages bring no host
# compiler, unlike cuda-nvcc.
name: allfold-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-version=13.0
  - cuda-cudart-static
  - cuda-nvcc-impl
  - cuda-nvtx-dev
