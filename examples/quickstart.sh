#!/usr/bin/env bash
# Installs TensorQL into .venv, makes two snapshots with a planted fault, and finds it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv

[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
echo "installing TensorQL into $venv"
"$venv/bin/pip" install --quiet --editable "$root"

mkdir -p "$root/examples/out"
cd "$root/examples/out"
"$venv/bin/python" ../make_snapshots.py
"$venv/bin/tensorql" --store tensorql.zarr -c "
    ingest 'ref.safetensors' as ref replace;
    ingest 'act.safetensors' as act replace;
    diff ref act where prefix='slat' having max_abs>1e-3"

echo
echo "To go on in the shell, with 'why ref act' for a start:"
echo "    source .venv/bin/activate && cd examples/out && tensorql"
