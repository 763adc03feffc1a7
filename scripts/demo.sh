#!/usr/bin/env bash
# Install, then train and evaluate the tiny model on the embedded sample. Takes the flags of `demo`.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
use_venv
exec alphafold-paddle demo "$@"
