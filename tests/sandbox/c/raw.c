// SPDX-License-Identifier: MIT OR Apache-2.0
/* Calls that the C library never makes, or that few programs ask it for. */
#include <sched.h>
#include <sys/resource.h>
#include <sys/time.h>

#include "case.h"

#define FCHMODAT2 452

static struct stat status_of(const char *path)
{
	struct stat st;

	OK(stat(path, &st));
	return st;
}

CASE(older_ways_to_descriptors)
{
	int fds[2], fd = OK(syscall(SYS_eventfd, 5));
	uint64_t count;

	EQ(read(fd, &count, 8), 8);
	EQ(count, 5);
	OK(syscall(SYS_pipe, fds));
	PUT(fds[1], "x");
	GET(fds[0], "x");
	PUT(OK(syscall(SYS_open, "f", O_WRONLY | O_CREAT, 0600)), "text");
	HOLDS("f", "text");
	OK(syscall(SYS_setrlimit, RLIMIT_NOFILE, &(struct rlimit){ 4, 4 }));
	FAILS(syscall(SYS_open, "f", O_RDONLY), EMFILE);
}

CASE(attributes_from_a_folder)
{
	struct timeval times[] = { { 1, 2 }, { 3, 4 } };
	int here = OK(open(".", O_PATH));

	OK(syscall(SYS_mknod, "fifo", S_IFIFO | 0600, 0));
	CHECK(S_ISFIFO(status_of("fifo").st_mode));
	FAILS(syscall(SYS_faccessat, here, "fifo", X_OK), EACCES);
	OK(syscall(SYS_fchmodat, here, "fifo", 0700));
	OK(syscall(SYS_faccessat, here, "fifo", X_OK));
	/* Linux has it since 6.6. */
	if (syscall(FCHMODAT2, here, "fifo", 0640, AT_SYMLINK_NOFOLLOW))
		EQ(errno, ENOSYS);
	else
		EQ(status_of("fifo").st_mode & 0777, 0640);
	OK(fchownat(here, "fifo", getuid(), getgid(), 0));
	FAILS(fchownat(here, "missing", -1, -1, 0), ENOENT);
	OK(syscall(SYS_futimesat, here, "fifo", times));
	EQ(status_of("fifo").st_mtim.tv_nsec, 4000);
}

CASE(copying_and_flushing)
{
	int in = create("in", "0123456789"), out = create("out", "");
	int memory = OK(memfd_create("m", 0));
	off_t at = 4;

	OK(readahead(in, 0, 10));
	EQ(copy_file_range(in, &at, out, NULL, 3, 0), 3);
	EQ(copy_file_range(in, NULL, out, NULL, 2, 0), 2);
	EQ(at, 7);
	HOLDS("out", "45601");
	FAILS(copy_file_range(in, NULL, out, NULL, 1, 1), EINVAL);
	OK(syncfs(memory));
	FAILS(syncfs(99), EBADF);
}

ROLE(flushing_all)
{
	int fd = create("f", "");

	PUT(fd, "text");
	EQ(syscall(SYS_sync), 0);
	HOLDS("f", "text");
}

CASE(scheduling_and_robust_lists)
{
	struct sched_param parameter = { 7 };
	size_t size;
	void *head;

	OK(sched_getparam(0, &parameter));
	SHOW(parameter.sched_priority);
	SHOW(sched_get_priority_max(SCHED_FIFO));
	SHOW(sched_get_priority_min(SCHED_RR));
	FAILS(sched_get_priority_max(99), EINVAL);
	OK(syscall(SYS_get_robust_list, 0, &head, &size));
	CHECK(head && size == 24);
}

CASE(signals_to_a_thread)
{
	siginfo_t info = { .si_code = SI_QUEUE };
	sigset_t set = only(SIGUSR1);

	mask(SIG_BLOCK, SIGUSR1);
	info.si_int = 9;
	OK(syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), SIGUSR1, &info));
	memset(&info, 0, sizeof(info));
	EQ(sigwaitinfo(&set, &info), SIGUSR1);
	EQ(info.si_int, 9);
	OK(syscall(SYS_tkill, gettid(), SIGUSR1));
	EQ(sigwaitinfo(&set, &info), SIGUSR1);
	FAILS(syscall(SYS_tkill, -1, 0), EINVAL);
}

CASE(posix_timers)
{
	struct sigevent event = { { 42 }, SIGUSR1, SIGEV_SIGNAL };
	struct itimerspec often = { { 0, MS }, { 0, MS } }, left;
	sigset_t set = only(SIGUSR1);
	siginfo_t info;
	timer_t timer;

	mask(SIG_BLOCK, SIGUSR1);
	OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
	OK(timer_settime(timer, 0, &often, NULL));
	nap(20);
	EQ(sigwaitinfo(&set, &info), SIGUSR1);
	CHECK(info.si_code == SI_TIMER && info.si_int == 42 && info.si_overrun > 0);
	CHECK(OK(timer_getoverrun(timer)) >= 0);
	OK(timer_gettime(timer, &left));
	EQ(left.it_interval.tv_nsec, MS);
	EQ(reap(CHILD(FAILS(timer_gettime(timer, &left), EINVAL))), 0);
	OK(timer_delete(timer));
	FAILS(timer_gettime(timer, &left), EINVAL);
}
