# SPDX-License-Identifier: GPL-2.0-only
obj-y := bless.o region.o signature.o
