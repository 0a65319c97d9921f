// SPDX-License-Identifier: MIT OR Apache-2.0
/* Write-behind and read-ahead on files, as the program itself sees them. */
#include <sys/file.h>
#include <sys/sendfile.h>

#include "case.h"

/* So many calls in a row that a library OS would be buffering by their end. */
#define RUN 64

static void put_run(int fd, const char *text)
{
	for (int i = 0; i < RUN; i++)
		PUT(fd, text);
}

static void get_run(int fd, const char *text)
{
	for (int i = 0; i < RUN; i++)
		GET(fd, text);
}

CASE(own_writes_through_other_descriptors)
{
	int out = create("f", ""), in = OK(open("f", O_RDONLY)), by_link;
	struct stat st;

	OK(link("f", "g"));
	by_link = OK(open("g", O_RDONLY));
	for (int i = 1; i <= 5; i++) {
		put_run(out, "ab");
		get_run(in, "ab");
		EQ(read(in, buf, 1), 0);
		put_run(out, "c");
		OK(stat("g", &st));
		EQ(st.st_size, 3 * RUN * i);
		get_run(by_link, "ab");
		get_run(by_link, "c");
		get_run(in, "c");
	}
}

CASE(changes_to_what_was_read_ahead)
{
	int out = create("f", ""), in = OK(open("f", O_RDONLY));

	put_run(out, "oooooooo");
	get_run(in, "o");
	EQ(pwrite(out, "new", 3, RUN), 3);
	GET(in, "new");
	get_run(in, "o");
	OK(truncate("f", 3 * RUN + 4));
	get_run(in, "o");
	EQ(read(in, buf, 100), 1);
	OK(lseek(in, 0, SEEK_SET));
	get_run(in, "o");
	OK(open("f", O_WRONLY | O_TRUNC));
	EQ(read(in, buf, 100), 0);
}

CASE(offsets)
{
	int fd = create("f", ""), copy = dup(fd);

	put_run(fd, "aaaa");
	EQ(lseek(copy, 0, SEEK_CUR), 4 * RUN);
	OK(lseek(fd, 0, SEEK_SET));
	get_run(fd, "a");
	EQ(unread(fd), 3 * RUN);
	put_run(copy, "b");
	get_run(fd, "a");
	EQ(lseek(copy, -2 * RUN, SEEK_CUR), RUN);
	get_run(fd, "b");
	EQ(size_of(fd), 4 * RUN);
}

CASE(appending)
{
	int plain = create("f", ""), flags = O_WRONLY | O_APPEND;
	int a = OK(open("f", flags)), b = OK(open("f", flags));

	for (int i = 0; i < RUN; i++) {
		PUT(a, "a");
		PUT(b, "bb");
	}
	EQ(lseek(a, 0, SEEK_CUR), 3 * RUN - 2);
	/* Linux appends even here. */
	EQ(pwrite(a, "!", 1, 0), 1);
	get_run(plain, "abb");
	GET(plain, "!");
}

static void *append_records(void *letter)
{
	int fd = OK(open("f", O_WRONLY | O_APPEND));
	char record[100];

	memset(record, (long)letter, sizeof(record));
	for (int i = 0; i < 2000; i++)
		EQ(write(fd, record, sizeof(record)), sizeof(record));
	return NULL;
}

CASE(threads_append_whole_records)
{
	int fd = create("f", "");
	pthread_t threads[4];

	for (int i = 0; i < 4; i++)
		threads[i] = spawn(append_records, 'a' + i);
	for (int i = 0; i < 4; i++)
		join(threads[i]);
	for (int i = 0; i < 8000; i++) {
		EQ(read(fd, buf, 100), 100);
		CHECK(!memcmp(buf, buf + 1, 99));
	}
	EQ(read(fd, buf, 1), 0);
}

CASE(more_than_any_buffer)
{
	int fd = create("f", "");

	send_filled(fd, 6 * MIB);
	OK(close(fd));
	EQ(receive_filled(OK(open("f", O_RDONLY))), 6 * MIB);
}

CASE(a_reused_descriptor_starts_afresh)
{
	for (int i = 0; i < 10; i++) {
		char name[] = { 'a' + i, 0 };
		int fd = create(name, "");

		put_run(fd, name);
		put_run(fd, name);
		OK(close(fd));
		EQ(open(name, O_RDONLY), fd);
		get_run(fd, name);
		OK(close(fd));
	}
}

CASE(other_calls_change_what_was_read_ahead)
{
	int out = create("f", ""), in = OK(open("f", O_RDONLY)), source = create("g", "copied");
	char *map;

	put_run(out, "oooooooo");
	get_run(in, "o");
	OK(lseek(out, RUN, SEEK_SET));
	EQ(sendfile(out, source, NULL, 6), 6);
	GET(in, "copied");
	get_run(in, "o");
	OK(fallocate(out, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 2 * RUN + 6, 1));
	EQ(read(in, buf, 1), 1);
	EQ(buf[0], 0);
	get_run(in, "o");
	map = (char *)OK(mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, out, 0));
	map[3 * RUN + 7] = 'm';
	GET(in, "m");
}

/* A call whose second piece is bad may fail or move the first, as Linux does by kind of file. */
static bool moved_one(long result)
{
	CHECK(result == 1 || (result == -1 && errno == EFAULT));
	return result == 1;
}

CASE(a_buffer_that_ends_early)
{
	char *end = (char *)map_pages(2) + PAGE;
	int fd = create("f", "");

	OK(munmap(end, PAGE));
	put_run(fd, "a");
	FAILS(write(fd, end, 10), EFAULT);
	if (!moved_one(writev(fd, (struct iovec[]){ { "b", 1 }, { end, 10 } }, 2)))
		PUT(fd, "b");
	put_run(fd, "c");
	OK(lseek(fd, 0, SEEK_SET));
	get_run(fd, "a");
	FAILS(read(fd, end, 10), EFAULT);
	if (!moved_one(readv(fd, (struct iovec[]){ { buf, 1 }, { end, 10 } }, 2)))
		GET(fd, "b");
	get_run(fd, "c");
	EQ(read(fd, buf, 10), 0);
}

static unsigned long checksum(const char *bytes, long len)
{
	unsigned long sum = len;

	for (long i = 0; i < len; i++)
		sum = sum * 31 + bytes[i];
	return sum;
}

static void random_step(uint64_t *seed, int fd)
{
	long len = draw(seed, sizeof(buf) >> draw(seed, 15)), offset = draw(seed, 200000);
	long repeats = 1 + draw(seed, len < 2000 ? 40 : 4), kind = draw(seed, 12);
	unsigned long sum = 0;

	fill(buf, offset, len);
	printf("descriptor %d, step %ld, %ld of %ld at %ld: ", fd, kind, repeats, len, offset);
	switch (kind) {
	case 0 ... 2:
		while (repeats--)
			sum += write(fd, buf, len);
		break;
	case 3 ... 5:
		while (repeats--)
			sum += checksum(buf, read(fd, buf, len));
		break;
	case 6:
		sum = pwrite(fd, buf, len, offset);
		break;
	case 7:
		sum = checksum(buf, pread(fd, buf, len, offset));
		break;
	case 8 ... 9:
		sum = lseek(fd, offset - (kind - 8) * 100000, draw(seed, 3));
		break;
	case 10:
		sum = ftruncate(fd, offset);
		break;
	default:
		sum = size_of(fd);
	}
	printf("%lx\n", sum);
}

static void random_steps(uint64_t seed)
{
	static char output[MIB];
	int fds[6];

	/* A write for each line could hide a fault, by flushing. */
	setvbuf(stdout, output, _IOFBF, sizeof(output));
	fds[0] = create("f", "");
	fds[1] = dup(fds[0]);
	fds[2] = OK(open("f", O_RDWR));
	fds[3] = OK(open("f", O_RDONLY));
	fds[4] = OK(open("f", O_RDWR | O_APPEND));
	fds[5] = create("g", "");
	for (int i = 0; i < 600; i++)
		random_step(&seed, fds[draw(&seed, ARRAY_SIZE(fds))]);
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		SHOW(lseek(fds[i], 0, SEEK_CUR));
	OK(lseek(fds[3], 0, SEEK_SET));
	while (SHOW(checksum(buf, OK(read(fds[3], buf, sizeof(buf))))))
		;
}

CASE(random_1)
{
	random_steps(1);
}

CASE(random_2)
{
	random_steps(2);
}

CASE(random_3)
{
	random_steps(3);
}

/* The roles keep the test informed on stdout, and wait for it on stdin. */
static void say_and_wait(const char *text)
{
	puts(text);
	EQ(read(0, buf, 1), 1);
}

/* Waits without a call, so that nothing but the library OS itself can flush. */
static void __attribute__((noreturn)) spin(void)
{
	for (;;)
		;
}

static int write_log(void)
{
	int fd = OK(open("log", O_WRONLY | O_CREAT, 0644));

	for (int i = 0; i < 1000; i++)
		PUT(fd, "0123456789");
	return fd;
}

ROLE(write_then_spin)
{
	write_log();
	spin();
}

ROLE(write_then_rename)
{
	write_log();
	OK(rename("log", "renamed"));
	spin();
}

ROLE(write_then_unlock)
{
	int lock = create("lock", "");

	OK(flock(lock, LOCK_EX));
	say_and_wait("locked");
	write_log();
	OK(flock(lock, LOCK_UN));
	spin();
}

ROLE(write_then_say)
{
	write_log();
	say_and_wait("written");
}

/* Tells of its progress through a shared mapping, which no buffer is ordered with. */
static void raise_flag(volatile char *flag)
{
	*flag = '1';
	spin();
}

static char *map_flag(void)
{
	return (char *)OK(mmap(NULL, 1, PROT_WRITE, MAP_SHARED, OK(open("flag", O_RDWR)), 0));
}

ROLE(write_then_flag)
{
	char *flag = map_flag();

	write_log();
	raise_flag(flag);
}

ROLE(write_fsync_flag)
{
	char *flag = map_flag();

	OK(fsync(write_log()));
	raise_flag(flag);
}

ROLE(flock_write_flag)
{
	char *flag = map_flag();

	OK(flock(create("log", ""), LOCK_EX));
	write_log();
	raise_flag(flag);
}

ROLE(lockf_write_flag)
{
	char *flag = map_flag();

	OK(lockf(create("log", ""), F_LOCK, 0));
	write_log();
	raise_flag(flag);
}

ROLE(write_then_crash)
{
	write_log();
	*(volatile char *)bad = 1;
}

ROLE(write_then_kill)
{
	write_log();
	raise(SIGKILL);
}

ROLE(write_then_exit)
{
	write_log();
	_exit(0);
}

/* The test replaces every "o" of the file when it hears from these. */
ROLE(read_around_a_change)
{
	int fd = OK(open("data", O_RDONLY));

	get_run(fd, "o");
	say_and_wait("reading");
	get_run(fd, "n");
}

ROLE(read_then_lock)
{
	int fd = OK(open("data", O_RDONLY));

	get_run(fd, "o");
	say_and_wait("reading");
	OK(flock(fd, LOCK_SH));
	get_run(fd, "n");
}

ROLE(lock_then_read)
{
	int fd = OK(open("data", O_RDONLY));

	OK(lockf(OK(open("data", O_RDWR)), F_LOCK, 0));
	get_run(fd, "o");
	say_and_wait("reading");
	get_run(fd, "n");
}

ROLE(read_some_input)
{
	get_run(0, "o");
}

ROLE(read_some_input_then_kill)
{
	get_run(0, "o");
	raise(SIGKILL);
}

ROLE(write_both_outputs)
{
	for (int i = 0; i < RUN; i++) {
		PUT(1, "1");
		PUT(2, "2");
	}
}

/* The test limits files to 5000 bytes. */
ROLE(overfill)
{
	int fd = create("log", "");

	handle(SIGXFSZ, SIG_IGN, 0);
	for (int i = 0; i < 500; i++)
		EQ(write(fd, "0123456789", 10), 10);
	FAILS(write(fd, "0123456789", 10), EFBIG);
	OK(fsync(fd));
	OK(close(fd));
}
