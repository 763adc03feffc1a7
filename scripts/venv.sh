# Sourced by the other scripts: activates the project's virtual environment, and installs what it lacks.
# PYTHON chooses the interpreter that makes it, and VENV its folder.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}

find_python() {
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11 python3.10}; do
        # Paddle 3.3 has wheels for these versions only.
        if "$candidate" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 14))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "Python 3.10 to 3.13 is needed. Install one, or name it in PYTHON." >&2
    return 2
}

# use_venv [EXTRA]
use_venv() {
    if [[ ! -x $venv/bin/pip ]]; then
        local python
        python=$(find_python)
        echo "Making a virtual environment in $venv"
        "$python" -m venv "$venv"
    fi
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH

    local extras=${1:-} stamp=$venv/installed-${1:-base}.toml
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        # The CPU build would overwrite a GPU build that is already there.
        compgen -G "$venv/lib/*/site-packages/paddlepaddle_gpu-*" >/dev/null || extras=cpu${extras:+,$extras}
        echo "Installing alphafold-paddle${extras:+[$extras]}"
        pip install --quiet --disable-pip-version-check --editable "$root${extras:+[$extras]}"
        cp "$root/pyproject.toml" "$stamp"
    fi
}
