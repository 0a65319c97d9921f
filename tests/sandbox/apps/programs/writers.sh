#!/usr/bin/env bash
# usage: writers.sh LIVES SQLITE-ARGUMENT...
#
# Keeps two writers going, kills each at random LIVES times, and prints their statuses.
lives=$1
shift

for writer in 0 1; do
	(
		RANDOM=$writer
		for ((life = 0; life < lives; life++)); do
			sqlite3 "$@" <writer.sql >"$writer-$life.out" &
			while [ ! -s "$writer-$life.out" ] && kill -0 $!; do
				sleep 0.02
			done
			sleep "0.0$((RANDOM % 4))$((RANDOM % 10))"
			kill -KILL $!
			wait $! 2>/dev/null
			echo $?
		done
	) &
done
wait
