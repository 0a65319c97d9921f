# SPDX-License-Identifier: GPL-2.0-only

TEST_GEN_PROGS := $(patsubst %.c,%,$(sort $(wildcard *_test.c)))
DRIVER_DIR := ../../../../security/safefetch/tests
LOCAL_HDRS := common.h $(DRIVER_DIR)/test_safefetch.h

include ../lib.mk

CFLAGS += -Wall -O1 -pthread $(KHDR_INCLUDES) -I$(DRIVER_DIR)
