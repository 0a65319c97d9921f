// SPDX-License-Identifier: MIT OR Apache-2.0
/* openat2(), asynchronous I/O, and the seldom-used calls about files. */
#include <linux/aio_abi.h>
#include <linux/openat2.h>
#include <sys/eventfd.h>

#include "case.h"

#define SYS_CACHESTAT 451
#define SYS_FILE_GETATTR 468
#define SYS_FILE_SETATTR 469

static long open_how(int dir, const char *path, int flags, int resolve)
{
	struct open_how how = { flags, flags & O_CREAT ? 0600 : 0, resolve };

	return syscall(SYS_openat2, dir, path, &how, sizeof(how));
}

/* Linux is the oracle for random paths through a small tree of links. */
CASE(resolving_with_restrictions)
{
	static const char * const names[] = {
		"a", "a", "b", "f", "..", ".", "up", "root", "down", "loop", "dangling", "missing"
	};
	static const int restrictions[] = {
		RESOLVE_BENEATH, RESOLVE_IN_ROOT, RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS,
		RESOLVE_IN_ROOT | RESOLVE_NO_XDEV
	};
	static const int flags[] = { O_RDONLY, O_PATH | O_NOFOLLOW, O_DIRECTORY, O_NOFOLLOW };
	uint64_t seed = 1;
	int top;

	OK(mkdir("top", 0700) | mkdir("top/a", 0710) | mkdir("top/a/b", 0711));
	close(create("f", "outside"));
	close(create("top/f", "1"));
	close(create("top/a/f", "22"));
	OK(symlink("..", "top/up") | symlink("..", "top/a/up") | symlink("/a", "top/root"));
	OK(symlink("a/b/", "top/down") | symlink("loop", "top/loop"));
	OK(symlink("a/new", "top/dangling"));
	top = OK(open("top", O_PATH));
	for (int round = 0; round < 300; round++) {
		char path[64] = "", *end = stpcpy(path, draw(&seed, 8) ? "" : "/");
		int resolve = restrictions[draw(&seed, 4)];
		struct stat status;
		long fd;

		for (long left = draw(&seed, 4); left >= 0; left--)
			end += sprintf(end, "%s%s", names[draw(&seed, ARRAY_SIZE(names))],
				       left || !draw(&seed, 8) ? "/" : "");
		fd = open_how(top, path, flags[draw(&seed, 4)], resolve);
		if (fd < 0) {
			printf("%s %x: %m\n", path, resolve);
			continue;
		}
		OK(fstat(fd, &status));
		printf("%s %x: %o %ld\n", path, resolve, status.st_mode,
		       S_ISDIR(status.st_mode) ? 0 : status.st_size);
		close(fd);
	}
	PUT(OK(open_how(top, "dangling", O_CREAT | O_WRONLY, RESOLVE_BENEATH)), "made");
	HOLDS("top/a/new", "made");
	FAILS(open_how(top, "f", O_RDONLY, RESOLVE_BENEATH | RESOLVE_IN_ROOT), EINVAL);
	OK(open_how(top, "../f", O_RDONLY, RESOLVE_NO_SYMLINKS));
}

CASE(resolving_in_proc)
{
	FAILS(open_how(AT_FDCWD, "/proc/self/exe", O_RDONLY, RESOLVE_NO_MAGICLINKS), ELOOP);
	FAILS(open_how(AT_FDCWD, "/proc/version", O_RDONLY, RESOLVE_NO_XDEV), EXDEV);
}

CASE(asynchronous_io)
{
	int fd = create("f", "0123456789"), done = OK(eventfd(0, 0));
	struct iocb write = {
		.aio_data = 1, .aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = fd,
		.aio_buf = (long)"ab", .aio_nbytes = 2, .aio_offset = 3,
		.aio_flags = IOCB_FLAG_RESFD, .aio_resfd = done,
	}, read = { .aio_data = 2, .aio_fildes = fd, .aio_buf = (long)buf, .aio_nbytes = 99 };
	struct iocb wrong = { .aio_fildes = -1 }, *blocks[] = { &write, &read, &wrong };
	struct io_event events[2];
	aio_context_t context = 0;

	OK(syscall(SYS_io_setup, 2, &context));
	EQ(syscall(SYS_io_submit, context, 3, blocks), 2);
	FAILS(syscall(SYS_io_submit, context, 1, blocks + 2), EBADF);
	EQ(syscall(SYS_io_getevents, context, 2, 2, events, NULL), 2);
	printf("%lld %lld %lld %s\n", events[0].data, events[0].res, events[1].res, buf);
	EQ(events_now(done) & POLLIN, POLLIN);
	EQ(syscall(SYS_io_pgetevents, context, 1, 1, events, &(struct timespec){ 0, MS }, NULL), 0);
	FAILS(syscall(SYS_io_cancel, context, &read, events), EINVAL);
	OK(syscall(SYS_io_destroy, context));
	FAILS(syscall(SYS_io_destroy, context), EINVAL);
}

CASE(questions_about_a_file)
{
	struct file_handle *handle = (void *)buf;
	int fd = create("f", "x"), mount;
	uint64_t range[2] = { 0 }, counts[5] = { 0 };

	SHOW(name_to_handle_at(AT_FDCWD, "f", handle, &mount, 0));
	SHOW(handle->handle_bytes);
	SHOW(name_to_handle_at(fd, "", handle, &mount, AT_EMPTY_PATH));
	SHOW(mount);
	SHOW(syscall(SYS_CACHESTAT, fd, range, counts, 0));
	SHOW(counts[0] + counts[3]);
	EQ(posix_fadvise(fd, 0, 0, 99), EINVAL);
	FAILS(readahead(OK(open(".", O_RDONLY)), 0, 1), EINVAL);
	FAILS(chroot("f"), ENOTDIR);
	FAILS(syscall(SYS_ustat, -1, buf), EINVAL);
	/* Older kernels lack these. */
	CHECK(syscall(SYS_FILE_GETATTR, fd, "f", buf, 24, 0) < 0);
	CHECK(syscall(SYS_FILE_SETATTR, fd, "f", memset(buf, 0, 24), 24, 0) < 0);
	CHECK(syscall(SYS_sysfs, 4) < 0);
}

CASE(vmsplice_takes_what_fits)
{
	struct iovec all = { map_pages(64), 64 * PAGE };
	int ends[2];

	OK(pipe(ends));
	FAILS(vmsplice(ends[0], &all, 1, SPLICE_F_NONBLOCK), EAGAIN);
	EQ(vmsplice(ends[1], &all, 1, 0), fcntl(ends[1], F_GETPIPE_SZ));
	FAILS(vmsplice(ends[1], &all, 1, SPLICE_F_NONBLOCK), EAGAIN);
}

CASE(a_chosen_signal_names_the_descriptor)
{
	struct f_owner_ex owner = { F_OWNER_TID, gettid() };
	sigset_t set = only(SIGRTMIN);
	siginfo_t info;
	int ends[2];

	OK(pipe(ends));
	mask(SIG_BLOCK, SIGRTMIN);
	FAILS(fcntl(ends[0], F_SETSIG, 65), EINVAL);
	OK(fcntl(ends[0], F_SETSIG, SIGRTMIN));
	OK(fcntl(ends[0], F_SETOWN_EX, &owner));
	OK(fcntl(ends[0], F_SETFL, O_ASYNC));
	EQ(fcntl(ends[0], F_GETSIG), SIGRTMIN);
	EQ(fcntl(ends[0], F_GETOWN), gettid());
	PUT(ends[1], "x");
	EQ(sigwaitinfo(&set, &info), SIGRTMIN);
	EQ(info.si_fd, ends[0]);
	EQ(info.si_code, POLL_IN);
}
