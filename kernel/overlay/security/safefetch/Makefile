# SPDX-License-Identifier: GPL-2.0-only

obj-y := cache.o control.o fetch.o memory.o string.o watch.o tests/

# Function tracers read user memory.
CFLAGS_REMOVE_fetch.o = $(CC_FLAGS_FTRACE)
