// SPDX-License-Identifier: MIT OR Apache-2.0
/* Descriptors that stand for processes. */
#include <sched.h>

#include "case.h"

#define BY_PIDFD ((idtype_t)3)

static long send_signal(int fd, int signal, siginfo_t *info)
{
	return syscall(SYS_pidfd_send_signal, fd, signal, info, 0);
}

CASE(its_own)
{
	int fd = OK(syscall(SYS_pidfd_open, getpid(), 0));
	siginfo_t info = { .si_signo = SIGUSR2, .si_code = SI_QUEUE };

	EQ(fcntl(fd, F_GETFD), FD_CLOEXEC);
	EQ(events_now(fd), 0);
	sprintf(buf, "/proc/self/fdinfo/%d", fd);
	buf[OK(read(OK(open(buf, O_RDONLY)), buf, PAGE))] = 0;
	EQ(atoi(strstr(buf, "\nPid:") + 5), getpid());
	handle(SIGUSR1, count_signal, 0);
	OK(send_signal(fd, SIGUSR1, NULL));
	EQ(caught[SIGUSR1], 1);
	FAILS(send_signal(fd, SIGUSR1, &info), EINVAL);
	FAILS(send_signal(create("f", ""), 0, NULL), EBADF);
	FAILS(waitid(BY_PIDFD, fd, &info, WEXITED), ECHILD);
	FAILS(syscall(SYS_pidfd_open, 0, 0), EINVAL);
}

CASE(a_child_is_signalled_polled_and_waited_for)
{
	pid_t child = CHILD(pause());
	int fd = OK(syscall(SYS_pidfd_open, child, O_NONBLOCK));
	siginfo_t info;

	FAILS(waitid(BY_PIDFD, fd, &info, WEXITED), EAGAIN);
	OK(send_signal(fd, SIGTERM, NULL));
	await(fd, POLLIN);
	OK(close(OK(syscall(SYS_pidfd_open, child, 0))));
	OK(waitid(BY_PIDFD, fd, &info, WEXITED));
	EQ(info.si_pid, child);
	EQ(info.si_status, SIGTERM);
	FAILS(send_signal(fd, 0, NULL), ESRCH);
	FAILS(syscall(SYS_pidfd_open, child, 0), ESRCH);
}

CASE(clone_gives_one)
{
	siginfo_t info;
	int fd = -1;

	if (!OK(syscall(SYS_clone, CLONE_PIDFD | SIGCHLD, 0, &fd, 0, 0)))
		_exit(7);
	OK(waitid(BY_PIDFD, fd, &info, WEXITED));
	EQ(info.si_status, 7);
}
