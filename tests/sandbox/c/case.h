/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * What the test programs share. "PROGRAM CASE" runs one case in an empty folder,
 * and "PROGRAM --list" gives each case's name and exit status.
 *
 * A case checks what it knows and shows the rest, for comparison with Linux. It may
 * sleep to make an order of events likely, but must pass in any order.
 */
#ifndef CASE_H
#define CASE_H

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define PAGE 4096L
#define MIB (1L << 20)
#define MS 1000000L
#define UNLISTED (-1)

void add_case(const char *name, void (*run)(void), int status);

#define CASE_WITH_STATUS(name, status)					\
	static void case_##name(void);					\
	static void __attribute__((constructor)) add_##name(void)	\
	{								\
		add_case(#name, case_##name, status);			\
	}								\
	static void case_##name(void)

#define CASE(name) CASE_WITH_STATUS(name, 0)
#define FATAL_CASE(name, signal) CASE_WITH_STATUS(name, 128 + (signal))
/* One side of a test whose other side is in Rust. */
#define ROLE(name) CASE_WITH_STATUS(name, UNLISTED)

long check_ok(long result, const char *text, const char *file, int line);
void check_equal(long result, long expected, const char *text, const char *file, int line);
void check_fails(long result, int error, const char *text, const char *file, int line);
long show(long result, const char *text);

/* Gives the result of a call, which must not be -1. */
#define OK(call) check_ok((long)(call), #call, __FILE__, __LINE__)
#define EQ(call, expected) check_equal((long)(call), (long)(expected), #call, __FILE__, __LINE__)
#define CHECK(condition) check_equal(!!(condition), 1, #condition, __FILE__, __LINE__)
#define FAILS(call, error) check_fails((long)(call), error, #call, __FILE__, __LINE__)
/* Prints the result, or the errno if it is -1. */
#define SHOW(call) show((long)(call), #call)

#define PUT(fd, text) put(fd, text, __FILE__, __LINE__)
/* Reads as many bytes as the text has. */
#define GET(fd, text) get(fd, text, __FILE__, __LINE__)
#define HOLDS(path, text) holds(path, text, __FILE__, __LINE__)

void put(int fd, const char *text, const char *file, int line);
void get(int fd, const char *text, const char *file, int line);
void holds(const char *path, const char *text, const char *file, int line);

/* An address that is never mapped. The compiler cannot see that. */
extern void *bad;
/* Room for results. */
extern char buf[1 << 16];
/* How often each signal has reached count_signal(). */
extern atomic_int caught[65];

/* Opens a new file for reading and writing, at offset 0. */
int create(const char *path, const char *text);
long size_of(int fd);
long unread(int fd);
void *map_pages(long count);
/* What poll() finds now, of all events. */
int events_now(int fd);
/* Waits for one of these events, or an error or hang-up. */
void await(int fd, int events);

long now(clockid_t clock);
struct timespec from_now(clockid_t clock, long ns);
void nap(long ms);

pthread_t spawn(void *(*run)(void *), long arg);
long join(pthread_t thread);

/* Runs the statements in a child, which then exits with 0, and gives its pid. */
#define CHILD(...)				\
	({					\
		pid_t child_ = OK(fork());	\
						\
		if (!child_) {			\
			__VA_ARGS__;		\
			_exit(0);		\
		}				\
		child_;				\
	})

/* Waits for a child, and gives its wait status. */
int reap(pid_t pid);

void count_signal(int signal);
void handle(int signal, void (*handler)(int), int flags);
void handle_info(int signal, void (*handler)(int, siginfo_t *, void *), int flags);
sigset_t only(int signal);
void mask(int how, int signal);
/* SIGALRM every so many microseconds, or never again. */
void tick(long us);

/* A random number below the bound. */
long draw(uint64_t *seed, long bound);
/* A stream of bytes that depend on their offset. */
void fill(char *bytes, long offset, long len);
bool is_filled(const char *bytes, long offset, long len);
/* Move that stream in pieces of random size, waiting with poll() on EAGAIN. */
void send_filled(int fd, long len);
long receive_filled(int fd);

#endif /* CASE_H */
