// SPDX-License-Identifier: MIT OR Apache-2.0
/* Open files and the descriptor table. */
#include <limits.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <termios.h>

#include "case.h"

CASE(read_write_seek)
{
	int fd = create("f", "");

	EQ(fd, 3);
	PUT(fd, "hello world");
	EQ(lseek(fd, 0, SEEK_CUR), 11);
	EQ(read(fd, buf, 10), 0);
	EQ(lseek(fd, -5, SEEK_END), 6);
	GET(fd, "world");
	FAILS(lseek(fd, -12, SEEK_CUR), EINVAL);
	FAILS(lseek(fd, 0, 99), EINVAL);
	EQ(lseek(fd, 0, SEEK_DATA), 0);
	EQ(lseek(fd, 0, SEEK_HOLE), 11);
	FAILS(lseek(fd, 11, SEEK_DATA), ENXIO);
	EQ(lseek(fd, 5L << 30, SEEK_SET), 5L << 30);
	EQ(write(fd, buf, 0), 0);
	EQ(size_of(fd), 11);
	PUT(fd, "x");
	EQ(size_of(fd), (5L << 30) + 1);
	FAILS(pread(fd, buf, 1, -1), EINVAL);
	FAILS(pwrite(fd, buf, 1, -1), EINVAL);
	EQ(close(fd), 0);
}

CASE(large_transfers_are_whole)
{
	long len = 5 * MIB + 123;
	char *out = malloc(len), *in = malloc(len + 1);
	int fd = create("f", "");

	fill(out, 0, len);
	EQ(write(fd, out, len), len);
	EQ(pwrite(fd, out, len, len), len);
	EQ(read(fd, in, len + 1), len);
	CHECK(is_filled(in, 0, len));
	EQ(pread(fd, in, len, 7), len);
	CHECK(is_filled(in, 7, len - 7));
}

CASE(vectors)
{
	struct iovec out[] = { { "ab", 2 }, { NULL, 0 }, { "cde", 3 } };
	struct iovec in[] = { { buf, 1 }, { buf + 2, 100 } };
	static struct iovec many[IOV_MAX + 1];
	int fd = create("f", "");

	EQ(writev(fd, out, 3), 5);
	EQ(pwritev(fd, out, 3, 3), 5);
	EQ(preadv(fd, in, 2, 0), 8);
	CHECK(!memcmp(buf, "a\0bcabcde", 9));
	EQ(readv(fd, in, 2), 3);
	EQ(pwritev2(fd, out, 1, -1, 0), 2);
	EQ(preadv2(fd, in, 2, 6, 0), 4);
	HOLDS("f", "abcabcdeab");
	EQ(writev(fd, out, 0), 0);
	EQ(writev(fd, many, IOV_MAX), 0);
	FAILS(writev(fd, many, IOV_MAX + 1), EINVAL);
	out[0].iov_len = -1;
	FAILS(writev(fd, out, 3), EINVAL);
}

CASE(open_flags)
{
	int fd = create("f", "text");

	OK(symlink("f", "link"));
	FAILS(open("f", O_CREAT | O_EXCL, 0600), EEXIST);
	FAILS(open("f", O_DIRECTORY), ENOTDIR);
	FAILS(open("link", O_NOFOLLOW), ELOOP);
	FAILS(open(".", O_WRONLY), EISDIR);
	FAILS(write(OK(open("f", O_RDONLY)), "x", 1), EBADF);
	FAILS(read(OK(open("f", O_WRONLY)), buf, 1), EBADF);
	FAILS(read(OK(open(".", O_RDONLY)), buf, 1), EISDIR);
	FAILS(ftruncate(OK(open("f", O_RDONLY)), 0), EINVAL);
	FAILS(read(OK(open("f", O_PATH)), buf, 1), EBADF);
	EQ(size_of(OK(open("link", O_PATH | O_NOFOLLOW))), 1);
	OK(open("link", O_WRONLY | O_TRUNC));
	EQ(size_of(fd), 0);
	SHOW(fcntl(OK(creat("g", 0600)), F_GETFL));
	SHOW(fcntl(OK(open("g", O_RDWR | O_SYNC | O_APPEND | O_NONBLOCK | O_CLOEXEC)), F_GETFL));
	SHOW(fcntl(OK(open(".", O_DIRECTORY)), F_GETFL));
	SHOW(fcntl(OK(open("g", O_PATH)), F_GETFL));
}

CASE(nameless_files)
{
	int fds[] = { create("f", ""), OK(open(".", O_TMPFILE | O_RDWR, 0600)),
		      OK(memfd_create("name", MFD_ALLOW_SEALING)) };

	OK(unlink("f"));
	for (int i = 0; i < 3; i++) {
		PUT(fds[i], "still here");
		OK(lseek(fds[i], 0, SEEK_SET));
		GET(fds[i], "still here");
	}
	OK(fcntl(fds[2], F_ADD_SEALS, F_SEAL_WRITE));
	EQ(fcntl(fds[2], F_GET_SEALS), F_SEAL_WRITE);
	FAILS(write(fds[2], "x", 1), EPERM);
}

CASE(bad_descriptors)
{
	const int fds[] = { -1, 3, 1000, INT_MAX, INT_MIN };
	struct stat st;

	for (size_t i = 0; i < ARRAY_SIZE(fds); i++) {
		FAILS(read(fds[i], buf, 1), EBADF);
		FAILS(write(fds[i], buf, 0), EBADF);
		FAILS(close(fds[i]), EBADF);
		FAILS(syscall(SYS_fstat, fds[i], &st), EBADF);
		FAILS(lseek(fds[i], 0, SEEK_SET), EBADF);
		FAILS(dup(fds[i]), EBADF);
		FAILS(fcntl(fds[i], F_GETFD), EBADF);
		FAILS(fsync(fds[i]), EBADF);
		FAILS(ioctl(fds[i], FIONREAD, buf), EBADF);
		FAILS(openat(fds[i], "f", O_RDONLY), EBADF);
	}
	/* A descriptor is 32 bits wide, whatever else the register holds. */
	EQ(syscall(SYS_write, 1 | 1L << 32, "x\n", 2), 2);
}

CASE(bad_addresses)
{
	void *addresses[] = { bad, (void *)(1UL << 63), (void *)-PAGE, map_pages(1) };
	int fd = create("f", "text");

	OK(mprotect(addresses[3], PAGE, PROT_NONE));
	for (size_t i = 0; i < ARRAY_SIZE(addresses); i++) {
		struct iovec piece = { addresses[i], 1 };
		void *address = addresses[i];

		FAILS(read(fd, address, 1), EFAULT);
		FAILS(write(fd, address, 1), EFAULT);
		FAILS(readv(fd, address, 1), EFAULT);
		FAILS(writev(fd, &piece, 1), EFAULT);
		FAILS(open(address, O_RDONLY), EFAULT);
		FAILS(stat("f", address), EFAULT);
		FAILS(rename("f", address), EFAULT);
		FAILS(pipe(address), EFAULT);
		FAILS(poll(address, 1, 0), EFAULT);
		FAILS(fcntl(fd, F_GETLK, address), EFAULT);
		FAILS(syscall(SYS_getcwd, address, PAGE), EFAULT);
	}
	FAILS(syscall(SYS_read, fd, "constant", 1), EFAULT);
	/* The failures have used up neither bytes nor descriptors. */
	GET(fd, "text");
	EQ(dup(fd), fd + 1);
}

CASE(path_at_the_end_of_a_mapping)
{
	char *end = (char *)map_pages(2) + PAGE;

	create("f", "");
	OK(munmap(end, PAGE));
	strcpy(end - 2, "f");
	OK(open(end - 2, O_RDONLY));
	end[-1] = 'f';
	FAILS(open(end - 2, O_RDONLY), EFAULT);
}

CASE(duplicates)
{
	int fd = create("f", "abcdef"), other = create("g", "other");

	EQ(dup(fd), 5);
	GET(5, "ab");
	GET(fd, "cd");
	EQ(dup2(fd, fd), fd);
	FAILS(dup3(fd, fd, 0), EINVAL);
	FAILS(dup3(fd, 9, O_APPEND), EINVAL);
	FAILS(dup2(77, other), EBADF);
	FAILS(dup2(fd, -1), EBADF);
	GET(other, "ot");
	EQ(dup3(fd, other, O_CLOEXEC), other);
	EQ(fcntl(other, F_GETFD), FD_CLOEXEC);
	EQ(fcntl(fd, F_GETFD), 0);
	EQ(fcntl(fd, F_DUPFD, 100), 100);
	EQ(fcntl(fd, F_DUPFD_CLOEXEC, 100), 101);
	EQ(fcntl(101, F_GETFD), FD_CLOEXEC);
	FAILS(fcntl(fd, F_DUPFD, -1), EINVAL);
	OK(close(fd));
	GET(101, "ef");
	OK(close(0));
	EQ(dup(5), 0);
	OK(close_range(5, 100, CLOSE_RANGE_CLOEXEC));
	EQ(fcntl(100, F_GETFD), FD_CLOEXEC);
	OK(close_range(5, ~0U, 0));
	FAILS(close(101), EBADF);
	FAILS(close_range(5, 4, 0), EINVAL);
}

CASE(status_flags)
{
	int fd = create("f", "abc"), copy = dup(fd), on = 1;

	OK(fcntl(fd, F_SETFL, O_APPEND | O_RDONLY | O_TRUNC));
	SHOW(fcntl(copy, F_GETFL));
	PUT(copy, "d");
	OK(fcntl(fd, F_SETFL, 0));
	OK(lseek(fd, 0, SEEK_SET));
	PUT(copy, "A");
	HOLDS("f", "Abcd");
	OK(ioctl(fd, FIONBIO, &on));
	SHOW(fcntl(copy, F_GETFL));
	OK(ioctl(fd, FIOCLEX));
	EQ(fcntl(fd, F_GETFD), FD_CLOEXEC);
	EQ(unread(fd), 3);
	FAILS(fcntl(fd, 9999), EINVAL);
	FAILS(tcgetattr(fd, (struct termios *)buf), ENOTTY);
}

CASE(sizes_and_syncs)
{
	int fd = create("f", "abcdef");

	OK(ftruncate(fd, 3));
	HOLDS("f", "abc");
	OK(truncate("f", 10));
	EQ(read(fd, buf, 20), 10);
	FAILS(ftruncate(fd, -1), EINVAL);
	FAILS(truncate(".", 0), EISDIR);
	EQ(posix_fallocate(fd, 0, 3 * PAGE), 0);
	EQ(size_of(fd), 3 * PAGE);
	EQ(posix_fadvise(fd, 0, 0, POSIX_FADV_SEQUENTIAL), 0);
	OK(sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE));
	OK(fdatasync(fd));
	OK(fsync(OK(open(".", O_RDONLY))));
	FAILS(fsync(1), EINVAL);
}

CASE(sendfile_moves_offsets)
{
	int in = create("in", "0123456789"), out = create("out", "");
	off_t offset = 6;

	GET(in, "0");
	PUT(out, "<");
	EQ(sendfile(out, in, NULL, 3), 3);
	EQ(sendfile(out, in, &offset, 100), 4);
	EQ(offset, 10);
	GET(in, "4");
	HOLDS("out", "<1236789");
}

CASE(whole_file_locks)
{
	int a = create("f", ""), b = OK(open("f", O_RDWR)), copy = dup(a);

	OK(flock(a, LOCK_SH));
	OK(flock(b, LOCK_SH));
	OK(flock(b, LOCK_UN));
	OK(flock(a, LOCK_EX));
	OK(close(a));
	FAILS(flock(b, LOCK_SH | LOCK_NB), EWOULDBLOCK);
	OK(close(copy));
	OK(flock(b, LOCK_EX | LOCK_NB));
	FAILS(flock(b, 0), EINVAL);
}

static int lock_on(int fd)
{
	struct flock lock = { .l_type = F_WRLCK };

	OK(fcntl(fd, F_OFD_GETLK, &lock));
	return lock.l_type;
}

CASE(record_locks)
{
	int a = create("f", "0123456789"), b = OK(open("f", O_RDWR));
	struct flock lock = { F_WRLCK, SEEK_CUR, 1, 3 }, found = { F_RDLCK };

	GET(a, "01");
	OK(fcntl(a, F_SETLK, &lock));
	OK(fcntl(b, F_OFD_GETLK, &found));
	EQ(found.l_start, 3);
	EQ(found.l_len, 3);
	found.l_pid = 0;
	FAILS(fcntl(b, F_OFD_SETLK, &found), EAGAIN);
	/* A process does not conflict with itself, and any close drops its locks. */
	OK(fcntl(b, F_SETLKW, &found));
	OK(close(OK(open("f", O_RDONLY))));
	EQ(lock_on(b), F_UNLCK);
	OK(fcntl(a, F_OFD_SETLKW, &lock));
	EQ(lock_on(b), F_WRLCK);
	OK(close(a));
	EQ(lock_on(b), F_UNLCK);
}

CASE(closing_a_duplicate_drops_record_locks)
{
	int a = create("f", ""), b = OK(open("f", O_RDWR));

	OK(lockf(a, F_LOCK, 0));
	EQ(lock_on(b), F_WRLCK);
	OK(close(dup(a)));
	EQ(lock_on(b), F_UNLCK);
}

CASE(devices)
{
	int null = OK(open("/dev/null", O_RDWR));

	PUT(null, "gone");
	EQ(read(null, buf, 1), 0);
	CHECK(!isatty(null));
	buf[99] = 1;
	EQ(read(OK(open("/dev/zero", O_RDONLY)), buf, 100), 100);
	EQ(buf[99], 0);
	EQ(read(OK(open("/dev/urandom", O_RDONLY)), buf, 100), 100);
	FAILS(write(OK(open("/dev/full", O_WRONLY)), "x", 1), ENOSPC);
}

CASE(descriptors_by_name)
{
	int fd = create("f", "abcdef");
	char cwd[PATH_MAX];
	struct stat st;

	GET(fd, "abc");
	EQ(dup2(fd, 40), 40);
	HOLDS("/proc/self/fd/40", "abcdef");
	HOLDS("/dev/fd/40", "abcdef");
	OK(stat("/proc/self/fd/40", &st));
	EQ(st.st_size, 6);
	OK(readlink("/proc/self/fd/40", buf, PATH_MAX));
	CHECK(!strcmp(buf, strcat(getcwd(cwd, sizeof(cwd) - 2), "/f")));
	FAILS(open("/proc/self/fd/41", O_RDONLY), ENOENT);
	HOLDS("/dev/stdin", "");
	OK(dup2(fd, 0));
	HOLDS("/dev/stdin", "abcdef");
	PUT(OK(open("/dev/stdout", O_WRONLY)), "by name\n");
}

CASE(status_right_after_opening)
{
	int writer = create("f", "12"), fd = OK(open("f", O_RDONLY));
	struct stat first, later;

	PUT(writer, "123");
	EQ(size_of(fd), 3);
	OK(close(writer));
	OK(close(fd));
	for (int flags = 0; flags <= O_NONBLOCK; flags += O_NONBLOCK) {
		OK(fstat(fd = OK(open("f", flags)), &first));
		OK(stat("f", &later));
		CHECK(!memcmp(&first, &later, sizeof(first)));
		SHOW(fcntl(fd, F_GETFL));
		OK(close(fd));
		FAILS(fstat(fd = OK(open("f", flags)), bad), EFAULT);
		OK(close(fd));
	}
}

CASE(opening_without_blocking)
{
	static const char * const paths[] = {
		"d", "d/", "d/f", "d//./f", "d/f/", "d/f/.", "d/no", "no/f", "d/../d/f", "link",
		"way/f", "d/fifo", ".", "./", "/dev/null", "/usr/bin/true", "/bin/true", "/tmp",
	};

	OK(mkdir("d", 0700));
	OK(close(create("d/f", "text")));
	OK(mkfifo("d/fifo", 0600));
	OK(symlink("d/f", "link"));
	OK(symlink("d", "way"));
	for (int i = 0; i < 2 * ARRAY_SIZE(paths); i++) {
		int fd = SHOW(open(paths[i / 2], O_NONBLOCK | (i % 2 ? O_NOFOLLOW : 0)));
		struct stat st;

		if (fd < 0)
			continue;
		OK(fstat(fd, &st));
		SHOW(st.st_mode & S_IFMT);
		SHOW(read(fd, buf, 4));
		OK(close(fd));
	}
}

CASE(closing_a_file_that_was_only_read_ends_its_lock)
{
	atomic_int *step = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int other = create("f", ""), fd;
	pid_t child = CHILD({
		while (!*step)
			nap(1);
		OK(flock(other, LOCK_EX | LOCK_NB));
	});

	OK(flock(fd = OK(open("f", O_RDONLY)), LOCK_EX));
	OK(close(fd));
	*step = 1;
	EQ(reap(child), 0);
}
