#!/usr/bin/env bash
# Installs TensorQL and everything its tests need into .venv, then runs them. Arguments go to pytest.
# Those marked heavy are left to .ci/run.
# Tests that need Chromium, SeaweedFS or llama.cpp are skipped without them, and say so.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
# Hundreds of tests start a process, and each would otherwise compile the source again.
unset PYTHONDONTWRITEBYTECODE

[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
echo "installing TensorQL and its test dependencies into $venv"
"$venv/bin/pip" install --quiet --editable ".[${EXTRAS:-test}]"
"$venv/bin/python" -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -m "not heavy" "$@"
