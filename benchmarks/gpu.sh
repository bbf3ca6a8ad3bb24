#!/usr/bin/env bash
# The GPU tests and benchmarks, on random weights, so that no network is needed.
# Usage: benchmarks/gpu.sh [tests] [memory] [stall] [classify] [segment] [detect3d] [chat] [transcribe].
# classify needs STOKER_TEST_DATA.
set -euo pipefail
cd "$(dirname "$0")/.."

for part in ${@:-tests memory stall classify segment detect3d chat transcribe}; do
  case $part in
    tests) python3 -m pytest -q tests/test_gpu.py tests/test_group_norm.py tests/test_hardware.py ;;
    memory) python3 benchmarks/memory.py ;;
    stall) python3 benchmarks/stall.py --rounds 1 ;;
    classify) python3 benchmarks/classify.py --random-weights --entrants peer-tuned plain --seeds 0 ;;
    segment) python3 benchmarks/segment_reference.py ;;
    detect3d) for on in 0 1; do STOKER_TRITON=$on python3 benchmarks/detect3d.py step; done ;;
    chat) python3 benchmarks/chat_reference.py ;;
    transcribe) python3 benchmarks/transcribe_reference.py ;;
    *) echo "There is no part $part." >&2; exit 2 ;;
  esac
done
