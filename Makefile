# The one entry point. Plain `make` installs what is missing and builds everything.
#
#   make demo          show the sandbox; then build the kernel, and search the Linux source by AnyCall
#   make test          linters, host tests and guest tests
#   make guest-test    rebuild the kernel and run the guest tests [T=filter] [DEBUG=1]
#   make test-full     the same, the guest tests on the debug kernel, and the long tests [LTP=checkout]
#   make ltp           compare the Linux Test Project's results natively and in the sandbox [LTP=checkout]
#   make system-test   package the kernel, and test a Debian system that boots it [LTP=checkout] [STAGES=names]
#   make deb           build target/limen_VERSION_amd64.deb
#   make bench         run every benchmark, and plot them in target/bench/report.html
#   make fuzz          fuzz each parser for 10 minutes
#   make soak          run all five parts at once on the debug kernel, for 30 minutes [SOAK=seconds]
#   make lint | kernel | kernel-debug | clean

CARGO_FLAGS := --release --locked
# Signs SBPF's VM library. It is made if it is missing.
SBPF_KEY ?= target/sbpf-key.pem
SOAK ?= 1800
ifeq ($(DEBUG),1)
GUEST_KERNEL := kernel-debug
GUEST_FLAGS := --debug
else
GUEST_KERNEL := kernel
GUEST_FLAGS :=
endif

.PHONY: all setup kernel kernel-debug tools demo lint host-test guest-test test test-full system-test ltp bench deb fuzz soak clean
# Each step uses every core by itself.
.NOTPARALLEL:

all: kernel tools

setup:
	@scripts/setup.sh

kernel: setup
	kernel/kernel.sh build fast

kernel-debug: setup
	kernel/kernel.sh build debug

tools: setup
	cargo build $(CARGO_FLAGS) $(TARGETS)
	@test -f $(SBPF_KEY) || target/release/limen sbpf keygen $(SBPF_KEY)
	@target/release/limen sbpf sign target/release/liblimen_sbpf_vm.so --key $(SBPF_KEY)

deb: tools
	tools/packaging/deb.sh target/release target

# The sandbox needs no kernel, so it comes before the wait for one.
demo: tools
	tools/scripts/demo.sh --sandbox
	kernel/kernel.sh build fast
	tools/scripts/demo.sh --anycall

lint: setup
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --workspace --all-targets -- -D warnings
	cargo clippy --locked --profile image -p limen-libos --features image -- -D warnings
	cargo clippy --locked --profile image -p limen-libos --features enclave -- -D warnings
	cargo clippy --locked --profile image -p limen-sgx-runner --features image -- -D warnings
	tools/scripts/shellcheck.sh
	tools/scripts/ruff.sh
	tools/scripts/checkpatch.sh
	kernel/kernel.sh lint

host-test: all
	cargo test $(CARGO_FLAGS) --workspace

guest-test: $(GUEST_KERNEL) tools
	tools/scripts/guest-test.sh $(GUEST_FLAGS) $(if $(T),'$(T)')

# The tests turn on features of dependencies. Built apart, the tools would be compiled twice.
test test-full system-test: TARGETS := --workspace --lib --bins --tests
test: all lint host-test guest-test

test-full: test kernel-debug $(if $(LTP),ltp)
	$(if $(LTP),,@echo 'skipped: the Linux Test Project; name its checkout with LTP=DIR')
	scripts/setup.sh full
	tools/scripts/long-tests.sh

system-test: tools
	scripts/setup.sh system
	tests/system/run.py $(if $(LTP),--ltp '$(LTP)') $(STAGES)

ltp: tools
	$(if $(LTP),,$(error name a checkout of github.com/linux-test-project/ltp with LTP=DIR))
	scripts/setup.sh ltp
	tests/sandbox/ltp/compare.py '$(LTP)'

bench: all
	scripts/setup.sh bench
	tools/scripts/bench.sh

fuzz: setup
	tools/scripts/fuzz.sh

soak: kernel-debug tools
	tools/scripts/soak.sh $(SOAK)

# The kernels stay in ~/.cache/limen, which all checkouts share.
clean:
	rm -rf target
