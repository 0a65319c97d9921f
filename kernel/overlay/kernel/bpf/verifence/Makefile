# SPDX-License-Identifier: GPL-2.0-only
obj-y := alu.o arrays.o bypass.o control.o jumps.o paths.o redundant.o stack.o step.o
