#!/usr/bin/env bash
# Install, then run the tests. Takes pytest's arguments.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
use_venv dev
cd "$root"
exec python -m pytest "$@"
