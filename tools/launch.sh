#!/bin/sh
# Finds a Python that is new enough to run launch.py.
tools=$(CDPATH= cd -P -- "$(dirname -- "$0")" && pwd)
for python in "$tools/../.venv/bin/python" python3 python3.14 python3.13 python3.12 python3.11 python; do
    if "$python" -IS -c 'import sys; sys.exit(sys.version_info < (3, 11))' >/dev/null 2>&1; then
        exec "$python" -ES "$tools/launch.py" "$@"
    fi
done
echo "shadegrad: Python 3.11 or later is needed, and there is none on PATH." >&2
exit 1
