#!/bin/bash
# Runs the Python that has PyTorch: the one that ./dev installed, else the first on PATH.
if [[ ${DEV_TORCH_PREFIX:-} && -e $DEV_TORCH_PREFIX/.complete ]]; then
  export PATH=$DEV_TORCH_PREFIX/bin:$PATH PYTHONNOUSERSITE=1
fi
exec python3 "$@"
