#!/usr/bin/env bash
# What scripts do with processes and descriptors. The output is the same in every run.
set -u

seq 20000 | sed 's/$/ word/' | sort -r | tee sorted | awk '{ sum += $1 } END { print sum }'
gzip -c sorted | gunzip | cmp - sorted && echo 'round trip'
yes | head -n 2
echo "statuses ${PIPESTATUS[*]}"
diff <(seq 3) <(seq 2 4)
echo "nested $(basename "/$(uname -s)" | tr '[:upper:]' '[:lower:]')"
tr a-c A-C <<END | rev
a here document
END

# Children share the offset of a file that they inherit.
{ echo one; /bin/echo two; (echo three); echo four; } >shared
{ read -r first; head -n 1; cat; echo "$first"; } <shared
for n in 1 2 3 4; do seq 500 | sed "s/^/$n /" | while read -r line; do echo "$line"; done >>appended & done
wait
sort appended | cksum

mkfifo fifo
echo 'through a FIFO' >fifo &
cat fifo
coproc cat
echo 'through a coprocess' >&"${COPROC[1]}"
read -r line <&"${COPROC[0]}" && echo "$line"
kill $!
wait $!
echo "killed $?"

trap 'echo trapped' USR1
sh -c "kill -USR1 $$"
timeout 0.05 sleep 60
echo "timed out $?"
(exit 42)
echo "subshell $?"
./missing 2>/dev/null
echo "missing $?"
./sorted 2>/dev/null
echo "not executable $?"

printf '#!/bin/sh\necho "script $*"\n' >script
chmod +x script
mkdir -p tree/a tree/b
touch tree/a/1 tree/b/2
find tree -type f -print0 | sort -z | xargs -0 -n 1 ./script
tar -cf - tree | (cd tree/a && tar -xf - && find . | sort)
flock lock sh -c 'flock -n lock true; echo "locked $?"'
exec env -i LAST=line printenv LAST
