#!/usr/bin/env bash
# Puts grpcurl and perf_analyzer in the bin folder of a virtual environment. Needs Debian or Ubuntu on x86-64, and
# micromamba unless grpcurl is on the PATH. The tests also call jq.
set -euo pipefail
venv=$(realpath "$1")
tools=$venv/tools
rm -rf "$tools" "$venv/bin/grpcurl"
mkdir "$tools"
cd "$tools"

grpcurl=$(command -v grpcurl) || {
  micromamba create -q -y -p "$tools/conda" -c conda-forge grpcurl
  grpcurl=$tools/conda/bin/grpcurl
}
ln -s "$grpcurl" "$venv/bin/grpcurl"

# The package perf-analyzer needs glibc 2.38, and pip takes an empty placeholder on older systems.
"$venv/bin/python" -m pip install -q --no-deps --target "$tools/triton" tritonclient==2.51.0
chmod +x triton/bin/perf_analyzer
apt-get download -qq libb64-0d
dpkg-deb -x libb64-0d_*.deb debian
libraries=$(echo "$tools"/debian/usr/lib/*-linux-gnu):$(echo "$venv"/lib/python*/site-packages/nvidia/cuda_runtime/lib)
printf '#!/bin/sh\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "$libraries" "$tools/triton/bin/perf_analyzer" >"$venv/bin/perf_analyzer"
chmod +x "$venv/bin/perf_analyzer"
