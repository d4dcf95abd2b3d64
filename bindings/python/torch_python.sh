#!/bin/bash
# Runs the Python that has PyTorch: the one that ./dev installed, else the first on PATH.
if [[ ${ALLFOLD_TORCH:-} && -e $ALLFOLD_TORCH/.complete ]]; then
  export PATH=$ALLFOLD_TORCH/bin:$PATH PYTHONNOUSERSITE=1
fi
exec python3 "$@"
