#!/usr/bin/env bash
# Run ruff on every tracked Python file. Debian 12 has no ruff, so pip puts it in the cache.
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly version=0.17.8
dir=${XDG_CACHE_HOME:-$HOME/.cache}/limen/ruff-$version
[ -x "$dir/bin/ruff" ] ||
	python3 -m pip install --quiet --upgrade --only-binary :all: --target "$dir" "ruff==$version"
git ls-files -z '*.py' | xargs -0r "$dir/bin/ruff" check --no-cache
