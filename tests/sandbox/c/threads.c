// SPDX-License-Identifier: MIT OR Apache-2.0
/* Threads: their lives, and that none holds up another. */
#include <sched.h>
#include <sys/file.h>

#include "case.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_barrier_t barrier;
static __thread long own = 5;
static atomic_int stop, arrived;
static long counter;
static int fds[2];

static void *spin(void *unused)
{
	arrived++;
	while (!stop)
		;
	return NULL;
}

static void *keep_own(void *value)
{
	EQ(own, 5);
	own = (long)value;
	CHECK(gettid() != getpid());
	pthread_barrier_wait(&barrier);
	nap(1);
	return (void *)own;
}

CASE(a_thousand_beside_a_spin_loop)
{
	pthread_t spinner = spawn(spin, 0), threads[1000];

	EQ(gettid(), getpid());
	pthread_barrier_init(&barrier, NULL, 1000);
	for (int i = 0; i < 1000; i++)
		threads[i] = spawn(keep_own, i);
	for (int i = 0; i < 1000; i++)
		EQ(join(threads[i]), i);
	stop = 1;
	join(spinner);
}

static void *identity(void *value)
{
	return value;
}

CASE(thread_slots_are_reused)
{
	for (int i = 0; i < 5000; i++)
		if (i % 50)
			EQ(pthread_detach(spawn(identity, 0)), 0);
		else
			EQ(join(spawn(identity, i)), i);
}

CASE(spin_loops_all_get_a_turn)
{
	for (int i = 0; i < 8; i++)
		spawn(spin, 0);
	while (arrived < 8)
		;
	HOLDS("/dev/null", "");
}

static void *call_for_ever(void *unused)
{
	for (arrived++; !stop;)
		getppid();
	return NULL;
}

CASE(a_loop_of_calls_starves_nobody)
{
	for (int i = 0; i < 5; i++)
		spawn(call_for_ever, 0);
	while (arrived < 5)
		sched_yield();
	nap(5);
	HOLDS("/dev/null", "");
}

static void *count(void *unused)
{
	for (int i = 0; i < 20000; i++) {
		pthread_mutex_lock(&mutex);
		counter++;
		if (!(i % 5000))
			nap(1);
		pthread_mutex_unlock(&mutex);
	}
	return NULL;
}

CASE(contended_mutex)
{
	pthread_t threads[8];

	for (int i = 0; i < 8; i++)
		threads[i] = spawn(count, 0);
	for (int i = 0; i < 8; i++)
		join(threads[i]);
	EQ(counter, 8 * 20000);
}

static void *take_turns(void *turn)
{
	pthread_mutex_lock(&mutex);
	for (int i = 0; i < 300; i++) {
		while (counter % 3 != (long)turn)
			pthread_cond_wait(&changed, &mutex);
		counter++;
		pthread_cond_broadcast(&changed);
	}
	pthread_mutex_unlock(&mutex);
	return NULL;
}

CASE(condition_variable)
{
	pthread_t threads[3];

	for (int i = 0; i < 3; i++)
		threads[i] = spawn(take_turns, i);
	for (int i = 0; i < 3; i++)
		join(threads[i]);
	EQ(counter, 900);
}

static void *use_own_file(void *number)
{
	char name[8], text[8];

	sprintf(name, "%ld", (long)number);
	for (int i = 0; i < 40; i++) {
		int fd;

		sprintf(text, "%ld.%d", (long)number, i);
		fd = create(name, text);
		HOLDS(name, text);
		OK(close(fd));
		OK(unlink(name));
	}
	return NULL;
}

CASE(replies_reach_their_callers)
{
	pthread_t threads[16];

	for (int i = 0; i < 16; i++)
		threads[i] = spawn(use_own_file, i);
	for (int i = 0; i < 16; i++)
		join(threads[i]);
}

static void *open_fifo(void *unused)
{
	return (void *)OK(open("fifo", O_RDONLY));
}

static void *lock_file(void *unused)
{
	return (void *)OK(flock(OK(open("f", O_RDWR)), LOCK_SH));
}

static void *lock_record(void *unused)
{
	return (void *)OK(fcntl(OK(open("f", O_RDWR)), F_OFD_SETLKW, &(struct flock){ F_RDLCK }));
}

static void *read_pipe(void *unused)
{
	char byte;

	return (void *)OK(read(fds[0], &byte, 1));
}

static void *sleep_long(void *unused)
{
	nap(1000000);
	return NULL;
}

static void *(*const blockers[])(void *) = { open_fifo, lock_file, lock_record, read_pipe };

/* Makes each of the blockers block. Closing the result releases the locks. */
static int obstruct(void)
{
	int fd = create("f", "");

	OK(mkfifo("fifo", 0600));
	OK(pipe(fds));
	OK(flock(fd, LOCK_EX));
	OK(fcntl(fd, F_OFD_SETLK, &(struct flock){ F_WRLCK }));
	return fd;
}

CASE(blocked_calls_hold_up_nobody)
{
	int locked = obstruct();
	pthread_t threads[80];

	for (int i = 0; i < 80; i++)
		threads[i] = spawn(blockers[i % 4], 0);
	nap(20);
	use_own_file(NULL);
	OK(open("fifo", O_WRONLY));
	OK(close(locked));
	OK(close(fds[1]));
	for (int i = 0; i < 80; i++)
		join(threads[i]);
}

static void *spin_cancellably(void *unused)
{
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	return spin(NULL);
}

static void unlock(void *unused)
{
	pthread_mutex_unlock(&mutex);
	counter++;
}

static void *wait_for_ever(void *unused)
{
	pthread_mutex_lock(&mutex);
	pthread_cleanup_push(unlock, NULL);
	while (!stop)
		pthread_cond_wait(&changed, &mutex);
	pthread_cleanup_pop(0);
	return NULL;
}

CASE(cancelling)
{
	void *(*const runs[])(void *) = { open_fifo, read_pipe, sleep_long, wait_for_ever,
					  spin_cancellably };

	obstruct();
	/* Often enough that the unwinder meets rewritten call sites too. */
	for (int i = 0; i < 25; i++) {
		pthread_t thread = spawn(runs[i % 5], 0);

		nap(2);
		EQ(pthread_cancel(thread), 0);
		EQ(join(thread), PTHREAD_CANCELED);
	}
	EQ(counter, 5);
	PUT(fds[1], "not taken");
	GET(fds[0], "not taken");
}

static void *exit_later(void *status)
{
	nap(20);
	exit((long)status);
}

CASE_WITH_STATUS(exit_ends_every_thread, 42)
{
	obstruct();
	for (int i = 0; i < 4; i++)
		spawn(blockers[i], 0);
	spawn(spin, 0);
	spawn(sleep_long, 0);
	spawn(exit_later, 256 + 42);
	wait_for_ever(NULL);
}

static void *outlive(void *thread)
{
	EQ(join((pthread_t)thread), 9);
	puts("the main thread has gone");
	return NULL;
}

CASE(main_thread_leaves_first)
{
	spawn(outlive, pthread_self());
	pthread_exit((void *)9);
}

CASE_WITH_STATUS(the_only_thread_exits, 3)
{
	syscall(SYS_exit, 3);
}

static void *crash(void *unused)
{
	return *(void **)bad;
}

FATAL_CASE(a_fault_ends_every_thread, SIGSEGV)
{
	spawn(spin, 0);
	join(spawn(crash, 0));
}

CASE(names)
{
	EQ(pthread_getname_np(pthread_self(), buf, 16), 0);
	puts(buf);
	EQ(pthread_setname_np(pthread_self(), "renamed"), 0);
	EQ(pthread_getname_np(pthread_self(), buf, 16), 0);
	puts(buf);
}

static void *report(void *unused)
{
	nap(20);
	use_own_file(NULL);
	puts("still running");
	return NULL;
}

ROLE(read_stdin_beside_a_thread)
{
	spawn(report, 0);
	GET(0, "input");
}
