// SPDX-License-Identifier: MIT OR Apache-2.0
/* What one process of a run can do to another, and what it hears of another's end. */
#include <elf.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "case.h"

CASE(an_orphan_gets_its_signal_and_a_subreaper)
{
	sigset_t set = only(SIGUSR1);
	int ready[2], signal, status;

	OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
	OK(pipe(ready));
	mask(SIG_BLOCK, SIGUSR1);
	if (!OK(fork())) {
		if (!OK(fork())) {
			OK(prctl(PR_SET_PDEATHSIG, SIGUSR1));
			PUT(ready[1], "x");
			_exit(sigwaitinfo(&set, NULL));
		}
		GET(ready[0], "x");
		_exit(0);
	}
	signal = OK(wait(&status)) ? WEXITSTATUS(status) : 0;
	OK(wait(&status));
	EQ(signal + WEXITSTATUS(status), SIGUSR1);
}

CASE(the_first_process_chooses_a_signal_too)
{
	int signal;

	FAILS(prctl(PR_SET_PDEATHSIG, 65), EINVAL);
	OK(prctl(PR_SET_PDEATHSIG, SIGTERM));
	nap(5);
	OK(prctl(PR_GET_PDEATHSIG, &signal));
	EQ(signal, SIGTERM);
}

CASE(priorities_limits_and_clocks_of_a_child)
{
	pid_t child = CHILD(pause());
	struct rlimit limit = { 7, 9 };
	clockid_t clock;

	OK(setpriority(PRIO_PROCESS, child, 19));
	EQ(getpriority(PRIO_PROCESS, child), 19);
	OK(prlimit(child, RLIMIT_CPU, &limit, NULL));
	OK(prlimit(child, RLIMIT_CPU, NULL, &limit));
	EQ(limit.rlim_max, 9);
	EQ(clock_getcpuclockid(child, &clock), 0);
	CHECK(now(clock) >= 0);
	OK(kill(child, SIGKILL));
	reap(child);
}

static void *report_and_wait(void *fd)
{
	sigset_t set = only(SIGUSR1);
	pid_t tid = gettid();

	OK(write((long)fd, &tid, sizeof(tid)));
	return (void *)(long)sigwaitinfo(&set, NULL);
}

CASE(signalling_a_thread_of_a_child)
{
	pid_t child, tid;
	int ends[2];

	OK(pipe(ends));
	mask(SIG_BLOCK, SIGUSR1);
	child = CHILD(_exit(join(spawn(report_and_wait, ends[1]))));
	OK(read(ends[0], &tid, sizeof(tid)));
	OK(tgkill(child, tid, SIGUSR1));
	EQ(reap(child), SIGUSR1 << 8);
}

CASE(a_childs_memory)
{
	char *pages = map_pages(2);
	struct iovec here = { buf, 2 * PAGE }, there = { pages, 2 * PAGE };
	int fd = open("/proc/sys/kernel/yama/ptrace_scope", O_RDONLY), ends[2];
	pid_t child;

	if (fd >= 0 && read(fd, buf, 1) == 1 && buf[0] != '0') {
		puts("skipped: Yama restricts debugging");
		return;
	}
	OK(mprotect(pages + PAGE, PAGE, PROT_READ));
	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	child = CHILD(pages[7] = 'a'; PUT(ends[1], "x"); GET(ends[1], "y"); _exit(pages[7]));
	GET(ends[0], "x");
	EQ(process_vm_readv(child, &here, 1, &there, 1, 0), 2 * PAGE);
	EQ(buf[7]++, 'a');
	EQ(process_vm_writev(child, &here, 1, &there, 1, 0), PAGE);
	PUT(ends[0], "y");
	EQ(reap(child), 'b' << 8);

	if (!geteuid())
		OK(setuid(65534));
	child = CHILD(OK(prctl(PR_SET_DUMPABLE, 0)); PUT(ends[1], "x"); GET(ends[1], "y"));
	GET(ends[0], "x");
	FAILS(process_vm_readv(child, &here, 1, &there, 1, 0), EPERM);
	PUT(ends[0], "y");
	EQ(reap(child), 0);
}

CASE(a_child_sets_the_sockets_timeout)
{
	struct timeval soon = { 0, 2000 };
	int ends[2];

	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	EQ(reap(CHILD(OK(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &soon, sizeof(soon))))), 0);
	FAILS(read(ends[0], buf, 1), EAGAIN);
}

/* The first byte that a core file has for an address, or -1. */
static int dumped(int core, void *address)
{
	Elf64_Ehdr header;
	Elf64_Phdr segment;

	EQ(pread(core, &header, sizeof(header), 0), sizeof(header));
	EQ(header.e_type, ET_CORE);
	for (int i = 0; i < header.e_phnum; i++) {
		uint64_t skip;

		OK(pread(core, &segment, sizeof(segment), header.e_phoff + i * sizeof(segment)));
		skip = (uint64_t)address - segment.p_vaddr;
		if (segment.p_type == PT_LOAD && skip < segment.p_filesz)
			return OK(pread(core, buf, 1, segment.p_offset + skip)) ? buf[0] : -1;
	}
	return -1;
}

CASE(core_files)
{
	int fd = open("/proc/sys/kernel/core_pattern", O_RDONLY);
	char *pages = map_pages(2), name[32] = "core";
	struct rlimit none = { 0, 64 * MIB }, some = { 64 * MIB, 64 * MIB };
	pid_t child;

	if (fd >= 0 && (read(fd, buf, 99) != 5 || strcmp(buf, "core\n"))) {
		puts("skipped: this machine puts core files elsewhere");
		return;
	}
	pages[0] = 'a';
	pages[PAGE] = 'b';
	OK(madvise(pages + PAGE, PAGE, MADV_DONTDUMP));
	OK(setrlimit(RLIMIT_CORE, &none));
	EQ(reap(CHILD(abort())), SIGABRT);
	OK(setrlimit(RLIMIT_CORE, &some));
	EQ(reap(CHILD(OK(prctl(PR_SET_DUMPABLE, 0)); abort())), SIGABRT);
	child = CHILD(*(volatile int *)bad = 0);
	EQ(reap(child), SIGSEGV | 0x80);
	if (access(name, F_OK))
		sprintf(name, "core.%d", child);
	fd = OK(open(name, O_RDONLY));
	EQ(dumped(fd, pages), 'a');
	EQ(dumped(fd, pages + PAGE), -1);
	EQ(reap(CHILD(abort())), SIGABRT | 0x80);
}
