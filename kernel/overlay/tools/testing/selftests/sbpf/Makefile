# SPDX-License-Identifier: GPL-2.0-only

TEST_GEN_PROGS := $(patsubst %.c,%,$(sort $(wildcard *_test.c)))
LOCAL_HDRS := common.h

CFLAGS += -Wall -O1 -pthread $(KHDR_INCLUDES)
LDLIBS += -lcrypto

include ../lib.mk
