// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Write to files from memory that faults or changes in the middle of the call.
 *
 * A file system copies into its page cache with faults disabled. If that copy comes up short, it
 * may throw the bytes away and fetch them again, which SafeFetch must allow. Each case checks the
 * file against the call's result, and prints that result, for comparison with SafeFetch off.
 *
 * usage: writes FOLDER
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define PAGE		4096L
#define SIZE		(40 * PAGE)	/* of one write */
#define OLD_SIZE	(3 * SIZE)	/* of a file that is overwritten */
#define GAP		(1024 * PAGE)	/* more than a file system faults in at once */
#define SPAN		(2 * SIZE + GAP)

#define COUNT(array)	(sizeof(array) / sizeof((array)[0]))
#define MUST(holds)	((holds) ? (void)0 : err(1, "%s: line %d", title, __LINE__))
#define CHECK(holds)	((holds) ? (void)0 : errx(1, "%s: not true: %s", title, #holds))

/* A byte tells which of these it belongs to, and something of its offset. */
enum text { ZEROS, OLD, FIRST, SECOND, TEXTS };

/* What is wrong with one page of the source. The first four act when the kernel faults on it. */
enum source { ABSENT, CHANGING, VANISHING, REVOKED, HOLE, OTHER_FILE, SAME_FILE };
static const char *const sources[] = {
	"absent", "changing", "vanishing", "revoked", "hole", "other file", "same file",
};

enum call { WRITE, WRITEV, AIO };
static const char *const calls[] = { "write", "writev", "aio" };

static const struct target {
	const char *name;
	int flags;
	long old_size;
	bool cached;
} targets[] = {
	{ "new" },
	{ "cached", 0, OLD_SIZE, true },
	{ "uncached", 0, OLD_SIZE },
	{ "append", O_APPEND, OLD_SIZE },
	{ "direct", O_DIRECT, OLD_SIZE },
};

/* The bad page, the write's offset in the file, and its offset in the source. */
static const struct shape {
	long page, position, skew;
} shapes[] = { { 1, 0, 0 }, { 7, 1000, 0 }, { 33, 2 * PAGE, 1234 } };

static char title[128];
static unsigned char *texts[TEXTS], *contents;
static int faults;
static aio_context_t aio;

/* The case in progress. The fault orders the handler's reads after the main thread's writes. */
static struct {
	enum source source;
	unsigned char *memory;
	long bad;
} now;

static void *map(long size, int flags, int fd)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0);

	MUST(memory != MAP_FAILED);
	return memory;
}

static void *handle_faults(void *unused)
{
	struct uffd_msg message;

	while (read(faults, &message, sizeof(message)) == sizeof(message)) {
		long offset = (message.arg.pagefault.address & -PAGE) - (long)now.memory;
		bool is_bad = offset == now.bad;
		struct uffdio_copy copy = {
			.dst = (long)now.memory + offset,
			.src = (long)texts[is_bad ? FIRST : SECOND] + offset,
			.len = PAGE,
		};
		/* The kernel has copied this page, or has faulted it in and is about to. */
		unsigned char *previous = now.memory + now.bad - PAGE;

		if (is_bad && now.source == CHANGING)
			memcpy(now.memory, texts[SECOND], now.bad);
		if (is_bad && now.source == VANISHING)
			MUST(!madvise(previous, PAGE, MADV_DONTNEED));
		if (is_bad && now.source == REVOKED)
			MUST(!mprotect(previous, PAGE, PROT_NONE));
		MUST(!ioctl(faults, UFFDIO_COPY, &copy));
	}
	err(1, "cannot read a fault");
}

static void evict(int fd)
{
	MUST(!fsync(fd));
	MUST(!posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED));
}

static int make_file(const char *name, enum text text, long size, bool cached)
{
	int fd;

	unlink(name);
	fd = open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
	MUST(fd >= 0 && write(fd, texts[text], size) == size);
	if (!cached)
		evict(fd);
	return fd;
}

/* Returns @size bytes of the first text, of which the page at @bad is missing or forbidden. */
static unsigned char *make_memory(enum source source, long size, long bad)
{
	unsigned char *memory = map(size, MAP_PRIVATE | MAP_ANONYMOUS, -1);
	struct uffdio_register range = { { (long)memory, size }, UFFDIO_REGISTER_MODE_MISSING };

	memcpy(memory, texts[FIRST], size);
	now.source = source;
	now.memory = memory;
	now.bad = bad;
	if (source == HOLE) {
		MUST(!mprotect(memory + bad, PAGE, PROT_NONE));
	} else {
		MUST(!madvise(memory + bad, PAGE, MADV_DONTNEED));
		MUST(!ioctl(faults, UFFDIO_REGISTER, &range));
	}
	return memory;
}

/* Maps the first text from a file, with only the pages before @bad in memory. */
static unsigned char *map_file(int fd, long size, long offset, long bad)
{
	unsigned char *memory = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, offset);

	MUST(memory != MAP_FAILED && pwrite(fd, texts[FIRST], size, offset) == size);
	evict(fd);
	MUST(!madvise(memory, size, MADV_RANDOM));
	MUST(!madvise(memory, bad, MADV_POPULATE_READ));
	return memory;
}

/* Returns how many bytes were written, or a negative error. */
static long write_by(enum call call, int fd, unsigned char *from, long position)
{
	struct iovec parts[] = {
		{ from, 2 * PAGE }, { from + 2 * PAGE, 9 * PAGE }, { from + 11 * PAGE, SIZE - 11 * PAGE },
	};
	struct iocb request = {
		.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = fd,
		.aio_buf = (long)from, .aio_nbytes = SIZE, .aio_offset = position,
	}, *requests[] = { &request };
	struct io_event event;
	long result;

	if (call == AIO) {
		MUST(syscall(SYS_io_submit, aio, 1, requests) == 1);
		MUST(syscall(SYS_io_getevents, aio, 1, 1, &event, NULL) == 1);
		return event.res;
	}
	result = call == WRITE ? pwrite(fd, from, SIZE, position) :
				 pwritev(fd, parts, COUNT(parts), position);
	return result < 0 ? -errno : result;
}

static long read_back(int fd)
{
	long size = pread(fd, contents, SPAN, 0);

	MUST(size >= 0);
	return size;
}

/* Whether each byte of the file from @start to @end is that of @one or that of @other. */
static bool holds(long start, long end, const unsigned char *one, const unsigned char *other)
{
	if (end <= start || !memcmp(contents + start, one, end - start))
		return true;
	for (long i = 0; i < end - start; i++) {
		if (contents[start + i] != one[i] && contents[start + i] != other[i]) {
			warnx("%s: byte %ld of the file is %#x", title, start + i, contents[start + i]);
			return false;
		}
	}
	return true;
}

static void run(const struct target *target, enum call call, enum source source, struct shape shape)
{
	static unsigned char before[OLD_SIZE + 2 * SIZE];
	const long mapped = SIZE + PAGE, bad = shape.page * PAGE;
	const bool direct = target->flags & O_DIRECT, may_fail = source == HOLE || source == REVOKED;
	int file = make_file("target", OLD, target->old_size, target->cached), other = -1, fd;
	long old_size, start, end, result, size;
	const unsigned char *first, *second;
	unsigned char *memory;

	if (direct)
		shape = (struct shape){ shape.page, shape.position & -PAGE };
	if (source == OTHER_FILE)
		other = make_file("source", ZEROS, 0, true);
	if (source == SAME_FILE)
		memory = map_file(file, mapped, OLD_SIZE - mapped, bad);
	else
		memory = other < 0 ? make_memory(source, mapped, bad) : map_file(other, mapped, 0, bad);

	/* Reading the file would bring it into the cache. */
	old_size = lseek(file, 0, SEEK_END);
	memset(before, 0, sizeof(before));
	memcpy(before, texts[OLD], target->old_size);
	if (source == SAME_FILE)
		memcpy(before + OLD_SIZE - mapped, texts[FIRST], mapped);

	fd = open("target", O_WRONLY | target->flags);
	MUST(fd >= 0);
	result = write_by(call, fd, memory + shape.skew, shape.position);
	printf("%s: %ld\n", title, result);
	CHECK(result == SIZE || (may_fail && (result > 0 || result == -EFAULT)));
	CHECK(source != HOLE || result <= bad - shape.skew);
	MUST(!munmap(memory, mapped));

	start = target->flags & O_APPEND ? old_size : shape.position;
	end = start + (result > 0 ? result : 0);
	first = texts[FIRST] + shape.skew;
	second = source == CHANGING || source == VANISHING ? texts[SECOND] + shape.skew : first;
	/* Once from the page cache, and once from the disk. */
	for (int pass = 0; pass < 2; pass++) {
		size = read_back(file);
		CHECK(size == (result > 0 && end > old_size ? end : old_size));
		CHECK(holds(0, start < size ? start : size, before, before));
		CHECK(holds(start, end, first, second));
		/* A direct write that fails may have reached the disk in part. */
		CHECK(holds(end, size, before + end, direct && may_fail ? first + end - start :
									  before + end));
		evict(file);
	}
	close(fd);
	close(file);
	if (other >= 0)
		close(other);
}

/* One writev() takes a buffer twice, and the buffer changes in between. */
static void run_twice(const struct target *target, bool protected)
{
	unsigned char *memory = make_memory(CHANGING, SIZE + GAP, SIZE + GAP - PAGE);
	struct iovec parts[] = { { memory, SIZE }, { memory + SIZE, GAP }, { memory, SIZE } };
	const unsigned char *again = texts[protected ? FIRST : SECOND];
	int fd = make_file("target", OLD, target->old_size, target->cached);

	MUST(pwritev(fd, parts, COUNT(parts), 0) == SPAN);
	evict(fd);
	CHECK(read_back(fd) == SPAN);
	CHECK(holds(0, SIZE, texts[FIRST], texts[FIRST]));
	CHECK(holds(SIZE, SIZE + GAP, texts[FIRST] + SIZE, texts[SECOND] + SIZE));
	CHECK(holds(SIZE + GAP, SPAN, again, again));
	printf("%s: %ld\n", title, SPAN);
	MUST(!munmap(memory, SIZE + GAP));
	close(fd);
}

/*
 * A vector too long for SafeFetch to keep as a matter of course. It has the upper half of its
 * memory, where the bad page is, and then the lower half or the upper one again.
 */
static void run_long(const struct target *target, enum source source, bool repeats)
{
	const long half = GAP / 2, bad = GAP - 9 * PAGE, next = repeats ? half : 0;
	unsigned char *memory = make_memory(source, GAP, bad);
	struct iovec parts[] = { { memory + half, half }, { memory + next, half } };
	const unsigned char *other = texts[source == CHANGING || source == VANISHING ? SECOND : FIRST];
	int fd = make_file("target", OLD, target->old_size, target->cached);
	long result = pwritev(fd, parts, COUNT(parts), 0);

	printf("%s: %ld\n", title, result);
	MUST(result > 0);
	CHECK(source == HOLE ? result <= bad - half : result == GAP || source == REVOKED);
	evict(fd);
	CHECK(read_back(fd) == (result > target->old_size ? result : target->old_size));
	CHECK(holds(0, result < half ? result : half, texts[FIRST] + half, other + half));
	CHECK(holds(half, result, texts[FIRST] + next, other + next));
	MUST(!munmap(memory, GAP));
	close(fd);
}

static bool safefetch_is_on(void)
{
	FILE *file = fopen("/proc/sys/kernel/safefetch/mode", "r");
	char mode[16] = "off";

	if (file) {
		MUST(fscanf(file, "%15s", mode) == 1);
		fclose(file);
	}
	return strcmp(mode, "off");
}

static void set_up(void)
{
	struct uffdio_api api = { .api = UFFD_API };
	pthread_t handler;

	contents = map(SPAN, MAP_PRIVATE | MAP_ANONYMOUS, -1);
	for (int text = 0; text < TEXTS; text++) {
		texts[text] = map(SPAN, MAP_PRIVATE | MAP_ANONYMOUS, -1);
		/* 61 is prime, so a byte that lands a page off is noticed. */
		for (long i = 0; text != ZEROS && i < SPAN; i++)
			texts[text][i] = text << 6 | i % 61;
	}
	faults = syscall(SYS_userfaultfd, 0);
	MUST(faults >= 0 && !ioctl(faults, UFFDIO_API, &api));
	MUST(!pthread_create(&handler, NULL, handle_faults, NULL));
	MUST(!syscall(SYS_io_setup, 1, &aio));
}

static void run_all(const struct target *target, enum call call)
{
	for (enum source source = 0; source < COUNT(sources); source++) {
		for (const struct shape *shape = shapes; shape < shapes + COUNT(shapes); shape++) {
			snprintf(title, sizeof(title), "%s, %s, %s at page %ld", target->name,
				 calls[call], sources[source], shape->page);
			run(target, call, source, *shape);
		}
	}
}

static void run_vectors(const struct target *target)
{
	snprintf(title, sizeof(title), "%s, one buffer twice", target->name);
	run_twice(target, safefetch_is_on());
	for (enum source source = 0; source <= HOLE; source++) {
		for (int repeats = 0; repeats < 2; repeats++) {
			snprintf(title, sizeof(title), "%s, long %s vector, %s", target->name,
				 repeats ? "repeating" : "disjoint", sources[source]);
			run_long(target, source, repeats);
		}
	}
}

int main(int argc, char **argv)
{
	if (argc != 2)
		errx(2, "usage: writes FOLDER");
	if (chdir(argv[1]))
		err(1, "%s", argv[1]);
	set_up();
	for (const struct target *target = targets; target < targets + COUNT(targets); target++) {
		for (enum call call = 0; call < COUNT(calls); call++)
			run_all(target, call);
		if (!target->flags)
			run_vectors(target);
	}
	return 0;
}
