# shellcheck shell=sh
# `default` prints pip's own index and its download host. `install ARGS` fills /workspace.
set -eu

# A venv that uv made has no pip, but the Python behind it carries one as a wheel.
if ! "$TOOLCHAIN" -c 'import pip' 2>/dev/null; then
    bundled=$("$TOOLCHAIN" -c 'import os; print(os.path.dirname(os.__file__))')/ensurepip/_bundled
    for wheel in /usr/share/python-wheels/pip-*.whl "$bundled"/pip-*.whl; do
        if [ -f "$wheel" ]; then export PYTHONPATH="$wheel"; fi
    done
    if [ -z "${PYTHONPATH-}" ]; then
        echo "$TOOLCHAIN has no pip. Install it (apt install python3-pip)" >&2
        exit 127
    fi
fi

if [ "$1" = default ]; then
    exec "$TOOLCHAIN" -c '
from pip._internal.models.index import PyPI as index
print(index.simple_url, "https://" + index.file_storage_domain)'
fi
shift

export PIP_CONFIG_FILE=/dev/null PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_INPUT=1 PIP_NO_CACHE_DIR=1 PIP_RETRIES=2
if [ -n "${CERTIFICATES-}" ]; then export PIP_CERT="$CERTIFICATES"; fi
set=/workspace/python
"$TOOLCHAIN" -m pip install --progress-bar off --no-compile --no-warn-conflicts --target $set "$@"

# Python reads .pth files only in a site folder.
if ls $set/*.pth >/dev/null 2>&1 && [ ! -e $set/sitecustomize.py ]; then
    echo 'import os, site; site.addsitedir(os.path.dirname(__file__))' >$set/sitecustomize.py
fi
# The files get new times on their way out, and no run can write bytecode. Some packages hold files that do not compile.
"$TOOLCHAIN" -m compileall -qq -f --invalidation-mode unchecked-hash -d /packages/python $set >/dev/null 2>&1 || true
