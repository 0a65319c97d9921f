# SPDX-License-Identifier: GPL-2.0-only
obj-y := bind.o loop.o memory.o run.o syscall.o verify.o
