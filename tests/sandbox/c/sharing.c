// SPDX-License-Identifier: MIT OR Apache-2.0
/* What several processes have at once: descriptors, locks and memory. */
#include <linux/futex.h>
#include <semaphore.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/un.h>

#include "net.h"

static void *shared_page(void)
{
	return (void *)OK(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

static void read_digits(int fd, char from, char to)
{
	for (char digit[2] = { from }; *digit <= to; ++*digit)
		GET(fd, digit);
}

CASE(offsets_across_a_fork)
{
	int in = create("in", "0123456789abcdef"), out = create("out", "");

	read_digits(in, '0', '6');
	PUT(out, "a");
	EQ(reap(CHILD(read_digits(in, '7', '9'); PUT(out, "b"))), 0);
	read_digits(in, 'a', 'f');
	PUT(out, "c");
	HOLDS("out", "abc");
}

CASE(flags_across_a_fork)
{
	int fds[2];

	OK(pipe(fds));
	EQ(reap(CHILD(OK(fcntl(fds[0], F_SETFL, O_NONBLOCK)))), 0);
	FAILS(read(fds[0], buf, 1), EAGAIN);
	EQ(reap(CHILD(CHECK(fcntl(fds[0], F_GETFL) & O_NONBLOCK); OK(fcntl(fds[0], F_SETFL, 0)))), 0);
	CHILD(nap(20); PUT(fds[1], "late"));
	OK(close(fds[1]));
	GET(fds[0], "late");
	EQ(read(fds[0], buf, 1), 0);
}

CASE(a_stream_through_a_pipe)
{
	int fds[2];

	OK(pipe(fds));
	CHILD(send_filled(fds[1], 2 * MIB));
	OK(close(fds[1]));
	EQ(receive_filled(fds[0]), 2 * MIB);
}

CASE(input_read_ahead_across_a_fork)
{
	int client, server;

	connection(&client, &server);
	PUT(client, "head|child|parent");
	GET(server, "head|");
	EQ(reap(CHILD(await(server, POLLIN); EQ(unread(server), 12); GET(server, "child|");
		      PUT(server, "1"))), 0);
	GET(server, "parent");
	for (int i = 0; i < 3; i++) {
		PUT(server, "2");
		GET(client, i ? "2" : "12");
		PUT(client, "more");
		GET(server, "more");
		EQ(reap(CHILD()), 0);
	}
}

CASE(output_written_behind_across_a_fork)
{
	int client, server;
	long sent = 0, count;

	connection(&client, &server);
	set_option(server, SOL_SOCKET, SO_SNDBUF, 65536);
	do {
		fill(buf, sent, sizeof(buf));
		count = send(server, buf, sizeof(buf), MSG_DONTWAIT);
		sent += count > 0 ? count : 0;
	} while (count > 0);
	CHILD(fill(buf, sent, 1000); EQ(write(server, buf, 1000), 1000));
	OK(close(server));
	EQ(receive_filled(client), sent + 1000);
}

CASE(a_listener_and_an_epoll_set_across_a_fork)
{
	int door = listener(), set = OK(epoll_create1(0)), client;
	struct epoll_event event = { EPOLLIN };
	pid_t pid;

	OK(epoll_ctl(set, EPOLL_CTL_ADD, door, &event));
	pid = CHILD(EQ(epoll_wait(set, &event, 1, -1), 1); PUT(OK(accept(door, NULL, NULL)), "hi"));
	client = OK(socket(AF_INET, SOCK_STREAM, 0));
	OK(connect_to(client, door));
	GET(client, "hi");
	EQ(reap(pid), 0);
}

CASE(a_childs_unix_socket)
{
	struct sockaddr_un address = { AF_UNIX, "made-by-a-child" }, peer;
	int fds[2], fd = OK(socket(AF_UNIX, SOCK_STREAM, 0)), door = OK(socket(AF_UNIX, SOCK_STREAM, 0));
	socklen_t len = sizeof(peer);
	struct ucred who;
	pid_t pid;

	OK(pipe(fds));
	pid = CHILD(OK(bind(door, (void *)&address, sizeof(address))); OK(listen(door, 1));
		    PUT(fds[1], "x"); fd = OK(accept(door, NULL, NULL)); len = sizeof(who);
		    OK(getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &who, &len)); EQ(who.pid, getppid()));
	GET(fds[0], "x");
	OK(connect(fd, (void *)&address, sizeof(address)));
	OK(getpeername(fd, (void *)&peer, &len));
	puts(peer.sun_path);
	EQ(reap(pid), 0);
}

CASE(locks_between_processes)
{
	struct flock lock = { F_WRLCK }, found = lock;
	int fd = create("f", "x"), fds[2];
	pid_t pid;

	OK(fcntl(fd, F_SETLK, &lock));
	OK(flock(fd, LOCK_EX));
	OK(pipe(fds));
	pid = CHILD(FAILS(fcntl(fd, F_SETLK, &lock), EAGAIN); OK(fcntl(fd, F_GETLK, &found));
		    EQ(found.l_pid, getppid()); OK(flock(fd, LOCK_EX));
		    FAILS(flock(open("f", O_RDONLY), LOCK_EX | LOCK_NB), EAGAIN);
		    PUT(fds[1], "x"); OK(fcntl(fd, F_SETLKW, &lock)); GET(fd, "y"));
	GET(fds[0], "x");
	EQ(pwrite(fd, "y", 1, 0), 1);
	OK(close(open("f", O_RDONLY)));
	EQ(reap(pid), 0);
	OK(fcntl(fd, F_SETLK, &lock));
}

CASE(mappings_agree_between_processes)
{
	int fd = OK(shm_open("/limen-case", O_RDWR | O_CREAT, 0600));
	char *page;

	OK(shm_unlink("/limen-case"));
	OK(ftruncate(fd, PAGE));
	page = (char *)OK(mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
	EQ(reap(CHILD(char *other = mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, fd, 0); *other = 'a';
		      OK(posix_fallocate(fd, 0, 2 * PAGE)); EQ(pwrite(fd, "b", 1, PAGE), 1))), 0);
	CHECK(page[0] == 'a' && page[PAGE] == 'b');
	GET(fd, "a");
}

CASE(semaphores_between_processes)
{
	sem_t *ping = shared_page(), *pong;
	struct timespec soon;
	pid_t pid;

	sprintf(buf, "/limen-case-%d", getpid());
	pong = sem_open(buf, O_CREAT, 0600, 0);
	CHECK(pong != SEM_FAILED);
	OK(sem_unlink(buf));
	OK(sem_init(ping, 1, 0));
	pid = CHILD({
		for (int i = 0; i < 100; i++) {
			OK(sem_wait(ping));
			OK(sem_post(pong));
		}
	});
	for (int i = 0; i < 100; i++) {
		OK(sem_post(ping));
		OK(sem_wait(pong));
	}
	EQ(reap(pid), 0);
	soon = from_now(CLOCK_REALTIME, 5 * MS);
	FAILS(sem_timedwait(ping, &soon), ETIMEDOUT);
	FAILS(syscall(SYS_futex, ping, FUTEX_WAIT, 99, NULL), EAGAIN);
	handle(SIGALRM, count_signal, 0);
	tick(5000);
	FAILS(sem_wait(ping), EINTR);
}

CASE(a_robust_mutex_between_processes)
{
	struct {
		pthread_mutex_t mutex;
		long count;
	} *it = shared_page();
	pthread_mutexattr_t attributes;

	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	EQ(pthread_mutex_init(&it->mutex, &attributes), 0);
	for (int i = 0; i < 3; i++)
		CHILD({
			for (int n = 0; n < 20000; n++) {
				EQ(pthread_mutex_lock(&it->mutex), 0);
				it->count++;
				pthread_mutex_unlock(&it->mutex);
			}
		});
	while (wait(NULL) > 0)
		;
	EQ(it->count, 60000);
	EQ(reap(CHILD(pthread_mutex_lock(&it->mutex))), 0);
	EQ(pthread_mutex_lock(&it->mutex), EOWNERDEAD);
}

/* Room for four descriptors. */
union rights {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(4 * sizeof(int))];
};

static long pass(int socket, const int *fds, int count)
{
	union rights rights = { { CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
	struct iovec part = { "x", 1 };
	struct msghdr message = { NULL, 0, &part, 1, &rights, CMSG_SPACE(count * sizeof(int)) };

	memcpy(CMSG_DATA(&rights.header), fds, count * sizeof(int));
	return sendmsg(socket, &message, 0);
}

/* Gives the message's flags. */
static int take(int socket, int *fds, int count, int flags)
{
	union rights rights;
	struct iovec part = { buf, 1 };
	struct msghdr message = { NULL, 0, &part, 1, &rights, CMSG_LEN(count * sizeof(int)) };

	EQ(recvmsg(socket, &message, flags), 1);
	EQ(message.msg_controllen, rights.header.cmsg_len);
	EQ(rights.header.cmsg_len, CMSG_LEN(count * sizeof(int)));
	memcpy(fds, CMSG_DATA(&rights.header), count * sizeof(int));
	return message.msg_flags;
}

static void use_passed(int socket)
{
	int fds[4];

	SHOW(take(socket, fds, 4, MSG_CMSG_CLOEXEC));
	EQ(fcntl(fds[0], F_GETFD), FD_CLOEXEC);
	read_digits(fds[0], '7', '8');
	GET(fds[1], "body");
	PUT(fds[1], "reply");
	FAILS(read(fds[2], buf, 1), EAGAIN);
	GET(OK(openat(fds[3], "in", O_RDONLY)), "0123");
	EQ(take(socket, fds, 1, 0), MSG_CTRUNC);
}

CASE(passing_descriptors)
{
	int pair[2], ends[2], fds[4], client;
	pid_t pid;

	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	pid = CHILD(use_passed(pair[1]));
	fds[0] = create("in", "0123456789");
	read_digits(fds[0], '0', '6');
	connection(&client, &fds[1]);
	PUT(client, "head|body");
	GET(fds[1], "head|");
	OK(pipe2(ends, O_NONBLOCK));
	fds[2] = ends[0];
	fds[3] = OK(open(".", O_RDONLY));
	FAILS(pass(pair[0], &(int){ 99 }, 1), EBADF);
	EQ(pass(pair[0], fds, 4), 1);
	EQ(pass(pair[0], fds + 2, 2), 1);
	OK(close(fds[1]));
	GET(client, "reply");
	EQ(reap(pid), 0);
	EQ(read(client, buf, 1), 0);
	GET(fds[0], "9");
}

CASE(passing_credentials)
{
	char control[CMSG_SPACE(sizeof(struct ucred))];
	struct iovec part = { buf, 1 };
	struct msghdr message = { NULL, 0, &part, 1, control, sizeof(control) };
	int pair[2];

	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	set_option(pair[1], SOL_SOCKET, SO_PASSCRED, 1);
	PUT(pair[0], "x");
	EQ(recvmsg(pair[1], &message, 0), 1);
	EQ(((struct ucred *)CMSG_DATA(CMSG_FIRSTHDR(&message)))->pid, getpid());
	EQ(sendmsg(pair[0], &message, 0), 1);
}

CASE(a_child_makes_a_socket_block_again)
{
	int client, server;

	connection(&client, &server);
	OK(fcntl(server, F_SETFL, O_NONBLOCK));
	FAILS(read(server, buf, 4), EAGAIN);
	EQ(reap(CHILD(OK(fcntl(server, F_SETFL, 0)))), 0);
	pid_t sender = CHILD(nap(10); PUT(client, "late"));

	EQ(read(server, buf, 4), 4);
	EQ(reap(sender), 0);
}

static atomic_bool stops_opening;

static void *open_and_close_fifo(void *unused)
{
	while (!stops_opening)
		OK(close(OK(open("fifo", O_WRONLY))));
	return NULL;
}

CASE(a_child_can_close_what_was_being_opened)
{
	int closed[2], hold[2], reader;
	pid_t children[24];

	OK(mkfifo("fifo", 0600));
	OK(pipe(closed));
	OK(pipe(hold));
	reader = OK(open("fifo", O_RDONLY | O_NONBLOCK));
	pthread_t thread = spawn(open_and_close_fifo, 0);

	for (size_t i = 0; i < ARRAY_SIZE(children); i++) {
		children[i] = CHILD(close(hold[1]); close(reader + 1); PUT(closed[1], "x");
				    EQ(read(hold[0], buf, 1), 0));
		GET(closed[0], "x");
	}
	stops_opening = true;
	join(thread);
	EQ(read(reader, buf, 1), 0);
	OK(close(hold[1]));
	for (size_t i = 0; i < ARRAY_SIZE(children); i++)
		EQ(reap(children[i]), 0);
}
