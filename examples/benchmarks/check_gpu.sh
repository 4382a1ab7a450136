#!/usr/bin/env bash
# Run the CUDA tests and a short benchmark of Mistral-7B with random weights, within 10 minutes and with no download.
# Each result of the benchmark is saved when it is measured, so a timeout loses only the later ones.
set -uo pipefail
cd "$(dirname "$0")/../.." || exit
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

timeout 60 python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "no CUDA device")' || exit
timeout 200 python -m pytest tests/devices -m gpu -q -rs --tb=short
test_status=$?
timeout $((580 - SECONDS)) python examples/benchmarks/speed.py --model mistral-7b --device cuda \
    --concepts 1 128 --rounds 5 prefill decoding training memory || exit
exit "$test_status"
