# The NCCL that ./dev bench compares with. It is installed only on a machine that has a GPU.
name: allfold-nccl
channels:
  - conda-forge
  - nodefaults
dependencies:
  - nccl=2.32.3
