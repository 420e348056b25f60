#!/bin/sh
# The Dockerfile's `uv pip install`, at the versions of constraints.txt. uv is gone again afterwards.
set -eu
export UV_NO_CACHE=1 UV_SYSTEM_CERTS=1 UV_PYTHON=/opt/splitserve/bin/python
export UV_CONSTRAINT=constraints.txt UV_BUILD_CONSTRAINT=constraints.txt
if [ -n "${WHEELS:-}" ]; then
  set -- --no-index --find-links "$WHEELS" "$@"
fi
tools=$(mktemp -d)
"$UV_PYTHON" -m pip install --quiet --no-cache-dir --disable-pip-version-check --target "$tools" \
  ${WHEELS:+--no-index --find-links "$WHEELS"} uv==0.13.15
"$tools/bin/uv" pip install "$@"
rm -r "$tools"
