# CPU PyTorch, for the tests of allfold.torch and the generation example. ./dev installs it for
# `test` and `torch` only.
name: allfold-torch
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytest=9.1.1
  - pytorch=2.13.0=cpu_generic*
  - transformers=5.17.0
