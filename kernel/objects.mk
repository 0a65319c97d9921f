# Print the objects that the configuration builds, in the folders that lead to the paths in $(wanted).
# Kbuild compiles any object that it is asked for, so the caller must know which ones belong.
# compile.sh runs this through Kbuild's run-command.

this := $(lastword $(MAKEFILE_LIST))
need-builtin := 1
need-modorder := 1
include $(srctree)/scripts/Makefile.build

.PHONY: list
list:
	@printf '%s\n' $(filter %.o,$(real-obj-y) $(real-obj-m) $(lib-y))
	@$(foreach dir,$(subdir-ym),$(if $(filter $(dir)/%,$(wanted)),$(MAKE) -f $(this) obj=$(dir) list &&)) true
