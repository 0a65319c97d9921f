# SPDX-License-Identifier: GPL-2.0-only

obj-$(CONFIG_SAFEFETCH_KUNIT_TEST) += cache_kunit.o
obj-$(CONFIG_SAFEFETCH_TEST_DRIVER) += test_safefetch.o
