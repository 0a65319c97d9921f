#!/usr/bin/env bash
# Check that survey.txt accounts for all code in TREE that may poll user memory, read it back, or give a
# kernel address to an unchecked accessor. survey/survey.py says how it looks.
#
# usage: survey.sh TREE
set -euo pipefail
here=$(dirname "$0")

# Debian 12 has no tree-sitter for Python, so pip puts it in the cache.
readonly parser=0.27.0 grammar=0.24.2
dir=${XDG_CACHE_HOME:-$HOME/.cache}/limen/tree-sitter-$parser-$grammar
[ -d "$dir/tree_sitter_c" ] ||
	python3 -m pip install --quiet --upgrade --only-binary :all: --target "$dir" \
		"tree-sitter==$parser" "tree-sitter-c==$grammar"
PYTHONPATH=$dir exec python3 -B "$here/survey/survey.py" "${1:?usage: survey.sh TREE}" "$here/survey.txt"
