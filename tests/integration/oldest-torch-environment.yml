# The oldest PyTorch on which release 1.0 ran.
name: allfold-oldest-torch
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - numpy
  - pytest
  - pytorch-cpu=2.4.1
  - setuptools
