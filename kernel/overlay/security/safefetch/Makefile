# SPDX-License-Identifier: GPL-2.0-only

obj-y := cache.o control.o digest.o fetch.o memory.o quick.o stale.o string.o vector.o watch.o
obj-y += tests/

# Function tracers read user memory.
CFLAGS_REMOVE_fetch.o = $(CC_FLAGS_FTRACE)
CFLAGS_REMOVE_quick.o = $(CC_FLAGS_FTRACE)
