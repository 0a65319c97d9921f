# SPDX-License-Identifier: GPL-2.0-only

obj-y := cache.o control.o fetch.o memory.o string.o watch.o

# Function tracers read user memory.
CFLAGS_REMOVE_fetch.o = $(CC_FLAGS_FTRACE)

obj-$(CONFIG_SAFEFETCH_KUNIT_TEST) += tests/cache_kunit.o
obj-$(CONFIG_SAFEFETCH_TEST_DRIVER) += tests/test_safefetch.o
