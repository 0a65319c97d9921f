// SPDX-License-Identifier: MIT OR Apache-2.0
/* timerfd, signalfd and inotify; splicing; pseudo-terminals. */
#include <pty.h>
#include <sys/epoll.h>
#include <sys/inotify.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>

#include "net.h"

CASE(timerfd)
{
	struct itimerspec soon = { { 0, MS }, { 0, MS } }, far = { { 7 }, { 1000 } }, old;
	int fd = OK(timerfd_create(CLOCK_MONOTONIC, 0));
	uint64_t count;

	OK(timerfd_settime(fd, 0, &soon, NULL));
	EQ(read(fd, &count, 8), 8);
	CHECK(count >= 1);
	await(fd, POLLIN);
	OK(timerfd_settime(fd, 0, &far, &old));
	EQ(old.it_interval.tv_nsec, MS);
	EQ(events_now(fd), 0);
	OK(timerfd_gettime(fd, &old));
	CHECK(old.it_interval.tv_sec == 7 && old.it_value.tv_sec > 900);
	FAILS(read(OK(timerfd_create(CLOCK_REALTIME, TFD_NONBLOCK)), &count, 8), EAGAIN);
	FAILS(timerfd_create(99, 0), EINVAL);
	FAILS(timerfd_gettime(0, &old), EINVAL);
}

CASE(signalfd)
{
	struct epoll_event event = { EPOLLIN };
	struct signalfd_siginfo info[2];
	sigset_t set = only(SIGUSR1);
	int fd = OK(syscall(SYS_signalfd, -1, &set, 8)), poller = OK(epoll_create1(0));
	pid_t pid;

	sigaddset(&set, SIGCHLD);
	OK(sigprocmask(SIG_BLOCK, &set, NULL));
	EQ(signalfd(fd, &set, 0), fd);
	FAILS(signalfd(0, &set, 0), EINVAL);
	EQ(events_now(fd), 0);
	OK(sigqueue(getpid(), SIGUSR1, (union sigval){ 42 }));
	FAILS(read(fd, info, 1), EINVAL);
	EQ(read(fd, info, sizeof(info)), sizeof(*info));
	CHECK(info->ssi_signo == SIGUSR1 && info->ssi_int == 42 && info->ssi_pid == getpid());
	OK(epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event));
	pid = CHILD(nap(10); _exit(3));
	EQ(epoll_wait(poller, &event, 1, -1), 1);
	EQ(read(fd, info, sizeof(info)), sizeof(*info));
	CHECK(info->ssi_pid == pid && info->ssi_code == CLD_EXITED && info->ssi_status == 3);
	FAILS(read(OK(signalfd(-1, &set, SFD_NONBLOCK)), info, sizeof(info)), EAGAIN);
}

CASE(sigio)
{
	int pair[2];

	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	handle(SIGIO, count_signal, 0);
	OK(ioctl(pair[0], FIOASYNC, &(int){ 1 }));
	OK(fcntl(pair[0], F_SETOWN, getpid()));
	EQ(fcntl(pair[0], F_GETOWN), getpid());
	CHECK(fcntl(pair[0], F_GETFL) & O_ASYNC);
	EQ(caught[SIGIO], 0);
	PUT(pair[1], "x");
	while (!caught[SIGIO])
		nap(1);
}

CASE(control_messages_with_a_datagram)
{
	char control[CMSG_SPACE(sizeof(int))];
	struct iovec part = { buf, 1 };
	struct msghdr message = { NULL, 0, &part, 1, control, sizeof(control) };
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);
	int fd = bound(SOCK_DGRAM);

	OK(connect_to(fd, fd));
	set_option(fd, IPPROTO_IP, IP_RECVTTL, 1);
	*header = (struct cmsghdr){ CMSG_LEN(sizeof(int)), IPPROTO_IP, IP_TTL };
	*(int *)CMSG_DATA(header) = 7;
	EQ(sendmsg(fd, &message, 0), 1);
	memset(control, 0, sizeof(control));
	EQ(recvmsg(fd, &message, 0), 1);
	CHECK(header->cmsg_type == IP_TTL && *(int *)CMSG_DATA(header) == 7);
}

CASE(inotify)
{
	int fd = OK(inotify_init1(IN_NONBLOCK)), watch;
	struct inotify_event *event;
	long len;

	watch = SHOW(inotify_add_watch(fd, ".", IN_CREATE | IN_MODIFY | IN_MOVE | IN_DELETE));
	FAILS(inotify_add_watch(fd, "missing", IN_CREATE), ENOENT);
	FAILS(read(fd, buf, sizeof(buf)), EAGAIN);
	PUT(OK(creat("a", 0600)), "x");
	OK(rename("a", "b"));
	await(fd, POLLIN);
	OK(inotify_rm_watch(fd, watch));
	len = OK(read(fd, buf, sizeof(buf)));
	for (char *at = buf; at < buf + len; at += sizeof(*event) + event->len) {
		event = (void *)at;
		printf("%#x %s\n", event->mask, event->len ? event->name : "");
	}
	FAILS(inotify_rm_watch(OK(syscall(SYS_inotify_init)), watch), EINVAL);
}

CASE(splicing)
{
	int in = create("in", "0123456789"), out = create("out", ""), a[2], b[2], client, server;
	struct iovec part = { "vm", 2 };
	off_t at = 2;

	OK(pipe(a));
	OK(pipe(b));
	EQ(splice(in, &at, a[1], NULL, 3, 0), 3);
	EQ(at, 5);
	EQ(tee(a[0], b[1], 100, 0), 3);
	PUT(out, "<");
	EQ(splice(a[0], NULL, out, NULL, 100, 0), 3);
	HOLDS("out", "<234");
	FAILS(splice(a[0], NULL, out, NULL, 1, SPLICE_F_NONBLOCK), EAGAIN);
	FAILS(splice(in, NULL, out, NULL, 1, 0), EINVAL);
	EQ(vmsplice(b[1], &part, 1, 0), 2);
	connection(&client, &server);
	PUT(client, "head|");
	EQ(splice(b[0], NULL, client, NULL, 100, 0), 5);
	GET(server, "head|");
	for (long done = 0; done < 5;)
		done += OK(splice(server, NULL, a[1], NULL, 100, 0));
	GET(a[0], "234vm");
	CHILD(nap(10); PUT(client, "late"));
	EQ(splice(server, NULL, a[1], NULL, 100, 0), 4);
}

CASE(a_pseudo_terminal)
{
	struct winsize size = { 24, 80 };
	struct termios mode;
	int master, slave;

	OK(openpty(&master, &slave, NULL, NULL, &size));
	OK(ioctl(master, TIOCGWINSZ, &size));
	EQ(size.ws_col, 80);
	CHECK(!strcmp(ttyname(slave), ptsname(master)));
	OK(close(OK(open(ptsname(master), O_RDWR | O_NOCTTY))));
	PUT(master, "line\n");
	GET(slave, "line\n");
	GET(master, "line\r\n");
	OK(tcgetattr(slave, &mode));
	OK(tcdrain(slave));
	OK(tcflush(slave, TCIFLUSH));
	OK(close(slave));
	FAILS(read(master, buf, 1), EIO);
}

static void lead_a_session(void)
{
	int status, tty = OK(open("/dev/tty", O_RDWR));
	pid_t job;

	EQ(tcgetpgrp(0), getpid());
	EQ(tcgetsid(tty), getpid());
	job = CHILD(OK(setpgid(0, 0)); GET(0, "in\n"); PUT(1, "!"); pause());
	EQ(waitpid(job, &status, WUNTRACED), job);
	EQ(WSTOPSIG(status), SIGTTIN);
	OK(tcsetpgrp(tty, job));
	OK(kill(-job, SIGCONT));
	PUT(tty, "?");
	EQ(reap(job), SIGINT);
	_exit(0);
}

CASE(job_control)
{
	int master;
	pid_t pid = OK(forkpty(&master, NULL, NULL, NULL));

	if (!pid)
		lead_a_session();
	GET(master, "?");
	PUT(master, "in\n");
	GET(master, "in\r\n!");
	PUT(master, "\3");
	EQ(reap(pid), 0);
}
