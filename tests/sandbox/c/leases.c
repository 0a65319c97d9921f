// SPDX-License-Identifier: MIT OR Apache-2.0
/* Leases, and F_NOTIFY. */
#include "case.h"

/* Blocks the signal, and has the file send it. */
static void choose_signal(int fd)
{
	mask(SIG_BLOCK, SIGRTMIN);
	OK(fcntl(fd, F_SETSIG, SIGRTMIN));
}

static void await_signal(int fd)
{
	sigset_t set = only(SIGRTMIN);
	siginfo_t info;

	EQ(sigwaitinfo(&set, &info), SIGRTMIN);
	EQ(info.si_fd, fd);
}

CASE(a_writer_waits_for_the_holder)
{
	pid_t writer;
	int fd;

	close(create("f", "old"));
	fd = OK(dup2(OK(open("f", O_RDONLY)), 40));
	choose_signal(fd);
	OK(fcntl(fd, F_SETLEASE, F_RDLCK));
	EQ(fcntl(fd, F_GETLEASE), F_RDLCK);
	writer = CHILD(PUT(OK(open("f", O_WRONLY)), "new"));
	await_signal(fd);
	GET(fd, "old");
	OK(fcntl(fd, F_SETLEASE, F_UNLCK));
	EQ(reap(writer), 0);
	HOLDS("f", "new");
}

CASE(a_folder_tells_of_a_new_file)
{
	int fd = OK(open(".", O_RDONLY));

	choose_signal(fd);
	OK(fcntl(fd, F_NOTIFY, DN_CREATE));
	close(create("f", ""));
	await_signal(fd);
}
