// SPDX-License-Identifier: MIT OR Apache-2.0
/* Routines that load. Each is called with "hello, world" in 4096 bytes, and 10. */
#if defined(CASE_headers_before)
#include <errno.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>
#endif

#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

#ifdef CASE_no_calls
int ROUTINE(void)
{
	return -7;				// => returns: -7
}
#endif

#ifdef CASE_no_result
void ROUTINE(void)
{
	getpid();				// => returns: 0
}
#endif

#ifdef CASE_counted_loops
long ROUTINE(char *text, long n)
{
	long total = 0;

	for (int i = 0; i < 100; i++)
		total += getpid() > 0;
	for (int i = 0; i < n && i < 64; i++)
		if (close(-1) < 0)
			total++;
	if (n < 0 || n > 50)
		return -1;
	while (n--)
		total += getpid() > 0;
	return total;				// => returns: 120
}
#endif

#ifdef CASE_local_index
long ROUTINE(char *text, long n)
{
	char bytes[16];

	copy_from_user(bytes, sizeof(bytes), text);
	bytes[(n + 1) & 15] = 1;
	return bytes[n & 15] + bytes[11];	// => returns: 109
}
#endif

#ifdef CASE_nested_loops
long ROUTINE(char *text, long n)
{
	long total = 0;

	limen_for(i, -2, n) {
		if (i == 3)
			continue;
		limen_for(j, 0, i) {
			if (j == 5)
				break;
			total += j;
		}
		if (i == 8)
			return total;		// => returns: 47
	}
	return -1;
}
#endif

#ifdef CASE_long_loop
long ROUTINE(char *text, long n)
{
	long odd = 0;

	limen_for(i, 0, n * 10000)
		odd += i & 1;
	return odd;				// => returns: 50000
}
#endif

#ifdef CASE_counter
long ROUTINE(char *text, long n)
{
	long failures = 0;

	limen_for(i, 0, n)
		if (close(-1 - i) < 0 && errno == EBADF)
			failures++;
	return failures;			// => returns: 10
}
#endif

#ifdef CASE_helpers
static __attribute__((noinline)) long twice(long n)
{
	return getpid() ? 2 * n : 0;
}

static __attribute__((noinline)) long more(long n)
{
	return twice(n) + twice(n + 1);
}

static long size_of(const char *path, struct stat *st, long a, long b, long c, long d)
{
	return stat(path, st) ? a + b + c + d : st->st_size;
}

long ROUTINE(char *text, long n)
{
	struct stat st;

	return more(n) + size_of("", &st, 1, 2, 3, n);	// => returns: 58
}
#endif

#ifdef CASE_tables
static const short squares[] = { 0, 1, 4, 9, 16, 25, 36, 49, 64, 81, 100, 121 };
static const char words[][8] = { "zero", "one", "two" };

static long weight(long n)
{
	switch (n) {
	case 7: return 31;
	case 8: return 5;
	case 9: return 77;
	case 10: return 1000;
	case 11: return 2;
	default: return 0;
	}
}

long ROUTINE(char *text, unsigned long n)
{
	if (n >= 12)
		return -1;
	return squares[n] + weight(n) + words[n & 1][1];	// => returns: 1201
}
#endif

#ifdef CASE_either_string
long ROUTINE(char *text, long n)
{
	return access(n > 5 ? "/" : "/no/such/file", F_OK) +
	       access(n > 50 ? "/nor/this/one/either" : ".", F_OK);	// => returns: 0
}
#endif

#ifdef CASE_division
long ROUTINE(char *text, long n)
{
	return -1234 / n * 100 + -1234 % (int)n + (-n >> 1);	// => returns: -12309
}
#endif

#ifdef CASE_scan
long ROUTINE(char *text, long n)
{
	const char *mapped = map_readonly(text, 4096);
	long length = 0;

	if (!mapped)
		return -1;
	limen_for(i, 0, 4096) {
		length = i;
		if (!mapped[i])
			break;
	}
	unmap(mapped);
	return length;				// => returns: 12
}
#endif

#ifdef CASE_string_functions
long ROUTINE(char *text, long n)
{
	char a[16], b[16];

	memset(b, 0, sizeof(b));
	memcpy(b, "hello, world", strlen("hello, world"));
	if (copy_from_user(a, sizeof(a), text) || memcmp(a, b, sizeof(a)))
		return -1;
	return copy_from_user(a, sizeof(a), NULL) ? errno + a[0] : 0;	// => returns: 14
}
#endif

#ifdef CASE_variable_count
long ROUTINE(char *text, long n)
{
	char bytes[64];
	long got = getrandom(bytes, n, 0);

	return got > 0 && write(-1, bytes, got) < 0 ? got : -1;	// => returns: 10
}
#endif

#ifdef CASE_scratch
LIMEN_SCRATCH(5 * 4096);

long ROUTINE(char *text, long n)
{
	char *buffer = limen_scratch(), *mapped;
	int fds[2];

	if (pipe(fds) || write(fds[1], text, n) != n || read(fds[0], buffer + 20000, n) != n)
		return -1;
	mapped = map(buffer, 5 * 4096);
	if (!mapped)
		return -1;
	n = mapped[20004];
	unmap(mapped);
	return n;				// => returns: 111
}
#endif

#ifdef CASE_arrays_of_the_caller
struct pair {
	char first, second;
};

long ROUTINE(const char *text, long n)
{
	long sum = 0, wide;

	limen_for_each(outer, (const struct pair *)text, n) {
		if (outer.first == 'o')
			break;
		limen_for_each(inner, text, 2) {
			if (inner == 'h')
				continue;
			sum += outer.second + inner;
		}
	}
	limen_for_each(none, text, -1)
		return none;
	errno = 0;
	limen_for_each(unread, (const int *)NULL, 1)
		return unread;
	if (errno != EFAULT || !limen_get(wide, (int *)NULL) || !limen_put((int *)NULL, 1))
		return -1;
	if (limen_put((char *)&text[n], -2) || limen_get(wide, &text[n]))
		return -1;
	return sum + wide;			// => returns: 409
}
#endif

#ifdef CASE_forever
long ROUTINE(char *text, long n)
{
	limen_forever {
		char byte;

		if (limen_get(byte, text++) || byte == ',')
			return n;		// => returns: 15
		n++;
	}
	return -1;
}
#endif

#ifdef CASE_negative_results
long ROUTINE(char *text, long n)
{
	int fd = open("/proc/self/mem", O_RDONLY);

	return lseek(fd, -8192, SEEK_SET);	// => returns: -8192
}
#endif

#ifdef CASE_headers_before
long ROUTINE(char *text, long n)
{
	return close(-1) ? errno + htons(n) : EXIT_FAILURE;	// => returns: 2569
}
#endif

#ifdef CASE_headers_after
#include <arpa/inet.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

long ROUTINE(char *text, long n)
{
	return close(-1) ? errno + htons(n) : EXIT_FAILURE;	// => returns: 2569
}
#endif
