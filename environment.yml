# The tools that ./dev installs. The C++ compiler is the system's, and so is the CUDA toolkit where
# there is one (see tools/cuda-environment.yml).
name: allfold
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Build
  - bazel=7.7.1
  - go=1.26.3
  - openjdk=21
  - patchelf=0.19.2
  - pip=26.2.1
  - pkg-config=0.29.2
  - python=3.12
  - setuptools=84.0.0
  - swig=4.5.1
  - wheel=0.48.0
  # Libraries. benchmark and gtest are the last builds that link against g++ 12's libstdc++.
  - benchmark=1.8.5
  - cli11=2.7.2
  - dlpack=1.3
  - gtest=1.15.2
  - nlohmann_json=3.12.0
  - numpy=2.5.4
  - pytest=9.1.1
  # Lint
  - buildifier=8.5.1
  - clang-22=22.1.0  # the built-in headers that clang-tidy reads
  - clang-format=22.1.0
  - clang-tools=22.1.0
  - golangci-lint=2.12.2
  - mypy=1.20.0
  - ruff=0.16.9
  - shellcheck=0.11.0
