// SPDX-License-Identifier: MIT OR Apache-2.0
#include <stdarg.h>
#include <sys/resource.h>
#include <sys/time.h>

#include "case.h"

void *bad = (void *)8;
char buf[1 << 16];
atomic_int caught[65];

static struct {
	const char *name;
	void (*run)(void);
	int status;
} cases[128];
static size_t case_count;

static void __attribute__((noreturn)) fail(const char *file, int line, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	fprintf(stderr, "%s:%d: ", file, line);
	vfprintf(stderr, format, args);
	fputc('\n', stderr);
	va_end(args);
	_exit(1);
}

void add_case(const char *name, void (*run)(void), int status)
{
	CHECK(case_count < ARRAY_SIZE(cases));
	cases[case_count].name = name;
	cases[case_count].run = run;
	cases[case_count++].status = status;
}

long check_ok(long result, const char *text, const char *file, int line)
{
	if (result == -1)
		fail(file, line, "%s: %m", text);
	return result;
}

void check_equal(long result, long expected, const char *text, const char *file, int line)
{
	if (result != expected)
		fail(file, line, "%s is %ld, not %ld (errno: %m)", text, result, expected);
}

void check_fails(long result, int error, const char *text, const char *file, int line)
{
	if (result != -1)
		fail(file, line, "%s is %ld, not errno %d", text, result, error);
	if (errno != error)
		fail(file, line, "%s: %m, not errno %d", text, error);
}

long show(long result, const char *text)
{
	if (result == -1)
		printf("%s: %m\n", text);
	else
		printf("%s = %ld\n", text, result);
	return result;
}

void put(int fd, const char *text, const char *file, int line)
{
	check_equal(write(fd, text, strlen(text)), strlen(text), "write", file, line);
}

void get(int fd, const char *text, const char *file, int line)
{
	char got[256] = "";
	size_t len = 0;

	while (len < strlen(text)) {
		long count = check_ok(read(fd, got + len, strlen(text) - len), "read", file, line);

		if (!count)
			break;
		len += count;
	}
	if (strcmp(got, text))
		fail(file, line, "read \"%s\", not \"%s\"", got, text);
}

void holds(const char *path, const char *text, const char *file, int line)
{
	int fd = check_ok(open(path, O_RDONLY), path, file, line);
	char byte;

	get(fd, text, file, line);
	check_equal(read(fd, &byte, 1), 0, "a read at the end", file, line);
	close(fd);
}

int create(const char *path, const char *text)
{
	int fd = OK(open(path, O_RDWR | O_CREAT | O_TRUNC, 0644));

	EQ(pwrite(fd, text, strlen(text), 0), strlen(text));
	return fd;
}

long size_of(int fd)
{
	struct stat st;

	OK(fstat(fd, &st));
	return st.st_size;
}

long unread(int fd)
{
	int count;

	OK(ioctl(fd, FIONREAD, &count));
	return count;
}

void *map_pages(long count)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS;

	return (void *)OK(mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE, flags, -1, 0));
}

int events_now(int fd)
{
	struct pollfd entry = { fd, POLLIN | POLLOUT | POLLPRI | POLLRDHUP };

	OK(poll(&entry, 1, 0));
	return entry.revents;
}

void await(int fd, int events)
{
	struct pollfd entry = { fd, events };

	EQ(poll(&entry, 1, -1), 1);
}

long now(clockid_t clock)
{
	struct timespec time;

	OK(clock_gettime(clock, &time));
	return time.tv_sec * 1000 * MS + time.tv_nsec;
}

struct timespec from_now(clockid_t clock, long ns)
{
	long then = now(clock) + ns;

	return (struct timespec){ then / (1000 * MS), then % (1000 * MS) };
}

void nap(long ms)
{
	struct timespec left = { ms / 1000, ms % 1000 * MS };

	while (nanosleep(&left, &left))
		EQ(errno, EINTR);
}

pthread_t spawn(void *(*run)(void *), long arg)
{
	pthread_t thread;

	EQ(pthread_create(&thread, NULL, run, (void *)arg), 0);
	return thread;
}

long join(pthread_t thread)
{
	void *result;

	EQ(pthread_join(thread, &result), 0);
	return (long)result;
}

int reap(pid_t pid)
{
	int status;

	while (waitpid(pid, &status, 0) != pid)
		EQ(errno, EINTR);
	return status;
}

void count_signal(int signal)
{
	caught[signal]++;
}

void handle(int signal, void (*handler)(int), int flags)
{
	struct sigaction action = { .sa_handler = handler, .sa_flags = flags };

	OK(sigaction(signal, &action, NULL));
}

void handle_info(int signal, void (*handler)(int, siginfo_t *, void *), int flags)
{
	struct sigaction action = { .sa_sigaction = handler, .sa_flags = flags | SA_SIGINFO };

	OK(sigaction(signal, &action, NULL));
}

sigset_t only(int signal)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, signal);
	return set;
}

void mask(int how, int signal)
{
	sigset_t set = only(signal);

	EQ(pthread_sigmask(how, &set, NULL), 0);
}

void tick(long us)
{
	struct itimerval timer = { { 0, us }, { 0, us } };

	OK(setitimer(ITIMER_REAL, &timer, NULL));
}

long draw(uint64_t *seed, long bound)
{
	*seed = *seed * 6364136223846793005UL + 1442695040888963407UL;
	return (*seed >> 33) % bound;
}

static char byte_at(long offset)
{
	return offset % 251 + offset / PAGE;
}

void fill(char *bytes, long offset, long len)
{
	for (long i = 0; i < len; i++)
		bytes[i] = byte_at(offset + i);
}

bool is_filled(const char *bytes, long offset, long len)
{
	for (long i = 0; i < len; i++)
		if (bytes[i] != byte_at(offset + i))
			return false;
	return true;
}

/* From one byte to more than any buffer of the library OS, evenly by logarithm. */
static long piece_size(uint64_t *seed)
{
	return 1 + draw(seed, MIB >> draw(seed, 20));
}

void send_filled(int fd, long len)
{
	char *piece = malloc(MIB);
	uint64_t seed = 1;

	for (long sent = 0; sent < len;) {
		long count = piece_size(&seed);

		if (count > len - sent)
			count = len - sent;
		fill(piece, sent, count);
		count = write(fd, piece, count);
		if (count < 0 && errno == EAGAIN)
			await(fd, POLLOUT);
		else
			sent += OK(count);
	}
	free(piece);
}

long receive_filled(int fd)
{
	char *piece = malloc(MIB);
	long received = 0, count;
	uint64_t seed = 2;

	while ((count = read(fd, piece, piece_size(&seed)))) {
		if (count < 0 && errno == EAGAIN) {
			await(fd, POLLIN);
			continue;
		}
		CHECK(is_filled(piece, received, OK(count)));
		received += count;
	}
	free(piece);
	return received;
}

int main(int argc, char **argv)
{
	bool list = argc > 1 && !strcmp(argv[1], "--list");

	setvbuf(stdout, NULL, _IOLBF, 0);
	for (size_t i = 0; argc > 1 && i < case_count; i++) {
		if (list && cases[i].status != UNLISTED)
			printf("%s %d\n", cases[i].name, cases[i].status);
		if (strcmp(argv[1], cases[i].name))
			continue;
		/* The cases that die on purpose should leave no core behind. */
		if (cases[i].status)
			setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
		cases[i].run();
		return 0;
	}
	if (!list)
		fprintf(stderr, "usage: %s CASE | --list\n", argv[0]);
	return list ? 0 : 2;
}
