#!/usr/bin/env bash
# Run shellcheck on every tracked file whose first line names a shell.
set -euo pipefail
cd "$(dirname "$0")/../.."

git ls-files -z | while IFS= read -rd '' file; do
	if [ -f "$file" ] && IFS= read -r first <"$file" && [[ $first =~ ^#!.*[/\ ](ba|da)?sh($|\ ) ]]; then
		printf '%s\0' "$file"
	fi
done | xargs -0 shellcheck
