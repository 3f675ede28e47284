#!/usr/bin/env bash
# The GPU tests and the step benchmark, with no network and no dataset. Each part has its own
# time limit, so that the whole ends within 8 minutes and a slow part cannot hide the other.
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "error: torch sees no GPU here.")' || exit
timeout 200 "$python" -m pytest -q -m gpu -n 4 tests/test_gpu.py
tests=$?
timeout 270 "$python" benchmarks/step.py "$@"
exit $((tests || $?))
