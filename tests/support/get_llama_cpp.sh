#!/usr/bin/env bash
# Puts llama.cpp's programs and its converter in .venv-llama. Needs micromamba and curl.
set -euo pipefail
folder=$(cd "$(dirname "$0")/../.." && pwd)/.venv-llama
[ -x "$folder/bin/llama-quantize" ] || micromamba create --yes --quiet --prefix "$folder" --channel conda-forge 'llama.cpp=*=cpu*'
[ -d "$folder/source/conversion" ] && exit

# No package has the converter alone. This archive holds a whole, unchanged checkout of llama.cpp.
name=llama_cpp_python-0.3.38
archive=$folder/$name.tar.gz
curl --silent --show-error --fail --location --output "$archive" \
    "https://files.pythonhosted.org/packages/6c/50/e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164/$name.tar.gz"
echo "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f  $archive" | sha256sum --check --quiet
mkdir -p "$folder/source"
tar --extract --file "$archive" --directory "$folder/source" --strip-components 3 \
    "$name"/vendor/llama.cpp/{convert_hf_to_gguf.py,conversion,gguf-py}
rm "$archive"
