# SPDX-License-Identifier: GPL-2.0-only

TEST_GEN_PROGS := $(patsubst %.c,%,$(sort $(wildcard *_test.c)))
TEST_GEN_FILES := $(patsubst progs/%.c,%.o,$(wildcard progs/*.bpf.c))
LOCAL_HDRS := common.h script.h
EXTRA_CLEAN = $(LIBBPF_DIR)

include ../lib.mk

CLANG ?= clang
LIBBPF_SRC := $(abspath $(top_srcdir)/tools/lib/bpf)
LIBBPF_DIR := $(abspath $(OUTPUT))/libbpf
LIBBPF := $(LIBBPF_DIR)/libbpf.a
BOUND_CALLS_H := $(abspath $(top_srcdir)/arch/x86/include/asm/bpf_anycall_bound.h)
INCLUDES := $(KHDR_INCLUDES) -I$(LIBBPF_DIR)/include -DBOUND_CALLS_H='"$(BOUND_CALLS_H)"'

CFLAGS += -Wall -O1 -pthread $(INCLUDES)
LDLIBS += -lelf -lz

UAPI_HDRS := $(top_srcdir)/include/uapi/linux/bpf_anycall.h \
	     $(top_srcdir)/arch/x86/include/uapi/asm/bpf_anycall_calls.h
LOCAL_HDRS += $(UAPI_HDRS) $(BOUND_CALLS_H)

$(LIBBPF): $(wildcard $(LIBBPF_SRC)/*.[ch]) $(top_srcdir)/tools/include/uapi/linux/bpf.h
	$(Q)mkdir -p $(LIBBPF_DIR)
	$(Q)$(MAKE) -C $(LIBBPF_SRC) OUTPUT=$(LIBBPF_DIR)/ DESTDIR=$(LIBBPF_DIR) prefix= \
		EXTRA_CFLAGS=-O1 $@ install_headers
	$(Q)touch $@

$(TEST_GEN_PROGS): $(LIBBPF) $(UAPI_HDRS)
$(OUTPUT)/entry_test $(OUTPUT)/script.bpf.o: $(BOUND_CALLS_H)

$(OUTPUT)/%.bpf.o: progs/%.bpf.c progs/kfuncs.h script.h $(UAPI_HDRS) $(LIBBPF)
	$(call msg,CLANG,,$@)
	$(Q)$(CLANG) --target=bpf -mcpu=v3 -g -O2 -Wall $(INCLUDES) -c $< -o $@
