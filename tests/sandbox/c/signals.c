// SPDX-License-Identifier: MIT OR Apache-2.0
/* Signals that the program sends itself, that timers raise, and faults. */
#include <setjmp.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <ucontext.h>

#include "case.h"

static siginfo_t last;
static sigset_t mask_in_handler;
static sigjmp_buf escape;
static int fds[2];

static void record(int signal, siginfo_t *info, void *context)
{
	last = *info;
	sigprocmask(SIG_BLOCK, NULL, &mask_in_handler);
	caught[signal]++;
}

static void record_and_escape(int signal, siginfo_t *info, void *context)
{
	record(signal, info, context);
	siglongjmp(escape, 1);
}

static bool is_blocked(int signal)
{
	sigset_t set;

	OK(sigprocmask(SIG_BLOCK, NULL, &set));
	return sigismember(&set, signal);
}

static bool is_pending(int signal)
{
	sigset_t set;

	OK(sigpending(&set));
	return sigismember(&set, signal);
}

CASE(bad_arguments)
{
	struct sigaction action = { .sa_handler = SIG_IGN };
	sigset_t all;

	sigfillset(&all);
	FAILS(sigaction(SIGKILL, &action, NULL), EINVAL);
	FAILS(syscall(SYS_rt_sigaction, 65, NULL, buf, 8L), EINVAL);
	FAILS(syscall(SYS_rt_sigaction, 0, NULL, buf, 8L), EINVAL);
	FAILS(syscall(SYS_rt_sigaction, SIGHUP, NULL, buf, 4L), EINVAL);
	FAILS(syscall(SYS_rt_sigaction, SIGHUP, bad, NULL, 8L), EFAULT);
	FAILS(sigprocmask(9, &all, NULL), EINVAL);
	FAILS(kill(getpid(), 65), EINVAL);
	FAILS(tgkill(getpid(), 0, 0), EINVAL);
	FAILS(tgkill(getpid(), INT32_MAX, 0), ESRCH);
	OK(kill(getpid(), 0));
	OK(sigprocmask(SIG_SETMASK, &all, NULL));
	CHECK(is_blocked(SIGSYS) && is_blocked(SIGSEGV) && !is_blocked(SIGKILL));
}

CASE(every_signal_can_be_caught)
{
	for (int signal = 1; signal <= SIGRTMAX; signal++) {
		if (signal == SIGKILL || signal == SIGSTOP || (signal > 31 && signal < SIGRTMIN))
			continue;
		handle_info(signal, record, 0);
		OK(raise(signal));
		EQ(caught[signal], 1);
		EQ(last.si_signo, signal);
		SHOW(last.si_code);
		OK(kill(getpid(), signal));
		EQ(caught[signal], 2);
		EQ(last.si_code, SI_USER);
		EQ(last.si_pid, getpid());
		EQ(last.si_uid, getuid());
	}
}

CASE(masks_and_flags)
{
	struct sigaction action = { .sa_sigaction = record, .sa_flags = SA_SIGINFO };

	action.sa_mask = only(SIGHUP);
	OK(sigaction(SIGUSR1, &action, NULL));
	mask(SIG_BLOCK, SIGUSR1);
	OK(raise(SIGUSR1));
	OK(raise(SIGUSR1));
	CHECK(is_pending(SIGUSR1) && !caught[SIGUSR1]);
	mask(SIG_UNBLOCK, SIGUSR1);
	EQ(caught[SIGUSR1], 1);
	CHECK(sigismember(&mask_in_handler, SIGUSR1) && sigismember(&mask_in_handler, SIGHUP));
	CHECK(!is_blocked(SIGUSR1) && !is_blocked(SIGHUP));
	handle_info(SIGUSR1, record, SA_NODEFER | SA_RESETHAND);
	OK(raise(SIGUSR1));
	CHECK(!sigismember(&mask_in_handler, SIGUSR1));
	OK(sigaction(SIGUSR1, NULL, &action));
	CHECK(action.sa_handler == SIG_DFL);
}

CASE(ignoring)
{
	OK(raise(SIGCHLD));
	OK(raise(SIGWINCH));
	OK(raise(SIGURG));
	OK(raise(SIGCONT));
	mask(SIG_BLOCK, SIGTERM);
	OK(raise(SIGTERM));
	handle(SIGTERM, SIG_IGN, 0);
	CHECK(!is_pending(SIGTERM));
	OK(raise(SIGTERM));
	CHECK(is_pending(SIGTERM));
	mask(SIG_UNBLOCK, SIGTERM);
}

CASE(queued_and_awaited)
{
	sigset_t set = only(SIGRTMIN);
	long start = now(CLOCK_MONOTONIC);

	sigaddset(&set, SIGRTMIN + 1);
	sigaddset(&set, SIGALRM);
	OK(sigprocmask(SIG_BLOCK, &set, NULL));
	for (int i = 0; i < 6; i++)
		OK(sigqueue(getpid(), SIGRTMIN + (i + 1) % 2, (union sigval){ i }));
	for (int i = 0; i < 6; i++) {
		EQ(sigwaitinfo(&set, &last), SIGRTMIN + i / 3);
		EQ(last.si_code, SI_QUEUE);
		SHOW(last.si_int);
	}
	FAILS(sigtimedwait(&set, NULL, &(struct timespec){ 0 }), EAGAIN);
	FAILS(sigtimedwait(&set, NULL, &(struct timespec){ 0, 10 * MS }), EAGAIN);
	CHECK(now(CLOCK_MONOTONIC) - start >= 10 * MS);
	tick(5000);
	EQ(sigtimedwait(&set, &last, &(struct timespec){ 100 }), SIGALRM);
	EQ(last.si_code, SI_KERNEL);
}

static char other_stack[1 << 16];

static void on_other_stack(int signal)
{
	stack_t stack = { .ss_flags = SS_DISABLE };

	CHECK((size_t)((char *)&stack - other_stack) < sizeof(other_stack));
	FAILS(sigaltstack(&stack, NULL), EPERM);
	OK(sigaltstack(NULL, &stack));
	EQ(stack.ss_flags, SS_ONSTACK);
	if (caught[signal]++ < 2)
		OK(raise(signal));
}

CASE(alternate_stack)
{
	stack_t stack;

	OK(sigaltstack(NULL, &stack));
	EQ(stack.ss_flags, SS_DISABLE);
	FAILS(sigaltstack(&(stack_t){ other_stack, 0, 100 }, NULL), ENOMEM);
	FAILS(sigaltstack(&(stack_t){ other_stack, 77, sizeof(other_stack) }, NULL), EINVAL);
	OK(sigaltstack(&(stack_t){ other_stack, 0, sizeof(other_stack) }, NULL));
	handle(SIGUSR1, on_other_stack, SA_ONSTACK | SA_NODEFER);
	OK(raise(SIGUSR1));
	EQ(caught[SIGUSR1], 3);
}

static void overflow(void)
{
	asm volatile("1: push %%rax; jmp 1b" ::: "memory");
}

static void *survive_overflow(void *unused)
{
	OK(sigaltstack(&(stack_t){ other_stack, 0, sizeof(other_stack) }, NULL));
	if (!sigsetjmp(escape, 1))
		overflow();
	return NULL;
}

CASE(stack_overflow_is_caught)
{
	handle_info(SIGSEGV, record_and_escape, SA_ONSTACK);
	survive_overflow(NULL);
	join(spawn(survive_overflow, 0));
	EQ(caught[SIGSEGV], 2);
}

#define FAULTS(code, signal, reason)			\
	do {						\
		last.si_signo = 0;			\
		handle_info(signal, record_and_escape, 0);	\
		if (!sigsetjmp(escape, 1))		\
			code;				\
		EQ(last.si_signo, signal);		\
		EQ(last.si_code, reason);		\
	} while (0)

CASE(faults)
{
	volatile char *page = map_pages(1);

	OK(mprotect((void *)page, PAGE, PROT_READ));
	FAULTS(page[5] = 1, SIGSEGV, SEGV_ACCERR);
	EQ(last.si_addr, page + 5);
	FAULTS(((void (*)(void))page)(), SIGSEGV, SEGV_ACCERR);
	FAULTS(*(volatile char *)bad, SIGSEGV, SEGV_MAPERR);
	EQ(last.si_addr, bad);
	FAULTS(asm volatile("hlt"), SIGSEGV, SI_KERNEL);
	FAULTS(asm volatile("ud2"), SIGILL, ILL_ILLOPN);
	FAULTS(asm volatile("int3"), SIGTRAP, SI_KERNEL);
	FAULTS(asm volatile("divb %b0" : : "c"(0) : "rax"), SIGFPE, FPE_INTDIV);
	page = (char *)OK(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, create("f", ""), 0));
	FAULTS(*page, SIGBUS, BUS_ADRERR);
}

static void unprotect(int signal, siginfo_t *info, void *context)
{
	OK(mprotect(info->si_addr, PAGE, PROT_READ | PROT_WRITE));
	caught[signal]++;
}

static void skip_ud2(int signal, siginfo_t *info, void *context)
{
	ucontext_t *saved = context;

	saved->uc_mcontext.gregs[REG_RIP] += 2;
	saved->uc_mcontext.gregs[REG_RAX] = 42;
	sigaddset(&saved->uc_sigmask, SIGHUP);
}

CASE(handlers_repair_faults)
{
	volatile char *pages = map_pages(100);
	long value = 0;

	OK(mprotect((void *)pages, 100 * PAGE, PROT_NONE));
	handle_info(SIGSEGV, unprotect, 0);
	for (int i = 0; i < 100; i++)
		pages[i * PAGE] = 1;
	EQ(caught[SIGSEGV], 100);
	handle_info(SIGILL, skip_ud2, 0);
	asm volatile("ud2" : "+a"(value));
	EQ(value, 42);
	CHECK(is_blocked(SIGHUP));
}

CASE(calls_are_interrupted)
{
	int locked = create("f", ""), other = OK(open("f", O_RDWR)), pair[2];

	OK(pipe(fds));
	OK(mkfifo("fifo", 0600));
	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	OK(flock(locked, LOCK_EX));
	OK(fcntl(locked, F_OFD_SETLK, &(struct flock){ F_WRLCK }));
	handle(SIGALRM, count_signal, 0);
	tick(3000);
	FAILS(read(fds[0], buf, 1), EINTR);
	FAILS(recv(pair[0], buf, 1, 0), EINTR);
	FAILS(open("fifo", O_RDONLY), EINTR);
	FAILS(flock(other, LOCK_EX), EINTR);
	FAILS(lockf(other, F_LOCK, 0), EINTR);
	/* A write that has begun reports its progress instead. */
	EQ(write(fds[1], map_pages(MIB / PAGE), MIB), fcntl(fds[1], F_GETPIPE_SZ));
	tick(0);
	/* The cancelled calls have left nothing behind. */
	FAILS(open("fifo", O_WRONLY | O_NONBLOCK), ENXIO);
	OK(flock(locked, LOCK_UN));
	OK(flock(locked, LOCK_EX | LOCK_NB));
}

CASE(waits_are_never_restarted)
{
	struct timespec left = { 100 };

	handle(SIGALRM, count_signal, SA_RESTART);
	tick(3000);
	FAILS(pause(), EINTR);
	FAILS(poll(NULL, 0, -1), EINTR);
	FAILS(select(0, NULL, NULL, NULL, NULL), EINTR);
	FAILS(epoll_wait(OK(epoll_create1(0)), (void *)buf, 1, -1), EINTR);
	FAILS(nanosleep(&left, &left), EINTR);
	CHECK(left.tv_sec > 10 && left.tv_sec <= 100);
}

static void feed_at_the_third(int signal)
{
	if (++caught[signal] == 3)
		PUT(fds[1], "x");
}

CASE(reads_are_restarted)
{
	OK(pipe(fds));
	handle(SIGALRM, feed_at_the_third, SA_RESTART);
	for (int i = 0; i < 10; i++) {
		caught[SIGALRM] = 0;
		tick(1000);
		GET(fds[0], "x");
		tick(0);
	}
}

CASE(waits_with_a_mask)
{
	int epoll = OK(epoll_create1(0));
	sigset_t open = only(SIGHUP);

	handle(SIGUSR1, count_signal, SA_RESTART);
	mask(SIG_BLOCK, SIGUSR1);
	OK(raise(SIGUSR1));
	FAILS(sigsuspend(&open), EINTR);
	OK(raise(SIGUSR1));
	FAILS(ppoll(NULL, 0, NULL, &open), EINTR);
	OK(raise(SIGUSR1));
	FAILS(pselect(0, NULL, NULL, NULL, NULL, &open), EINTR);
	OK(raise(SIGUSR1));
	FAILS(epoll_pwait(epoll, (void *)buf, 1, -1, &open), EINTR);
	EQ(caught[SIGUSR1], 4);
	EQ(ppoll(NULL, 0, &(struct timespec){ 0, MS }, &open), 0);
	CHECK(is_blocked(SIGUSR1) && !is_blocked(SIGHUP));
}

CASE(timers_interrupt_a_spin_loop)
{
	const int signals[] = { SIGALRM, SIGVTALRM, SIGPROF };
	struct itimerval timer = { { 0, 2000 }, { 0, 2000 } }, off = { 0 };

	EQ(alarm(100), 0);
	CHECK(alarm(0) > 10);
	for (int which = ITIMER_REAL; which <= ITIMER_PROF; which++) {
		handle(signals[which], count_signal, 0);
		OK(setitimer(which, &timer, NULL));
		while (caught[signals[which]] < 3)
			;
		OK(setitimer(which, &off, &timer));
		timer.it_value = timer.it_interval;
		EQ(timer.it_interval.tv_usec, 2000);
		OK(getitimer(which, &off));
		CHECK(!timerisset(&off.it_value));
	}
	FAILS(setitimer(3, &timer, NULL), EINVAL);
}

static atomic_int handled_by;

static void note_thread(int signal)
{
	handled_by = gettid();
}

static void *spin_until_handled(void *unused)
{
	mask(SIG_UNBLOCK, SIGUSR1);
	while (!handled_by)
		;
	return (void *)(long)gettid();
}

CASE(the_right_thread_handles)
{
	handle(SIGUSR1, note_thread, 0);
	mask(SIG_BLOCK, SIGUSR1);
	for (int i = 0; i < 4; i++) {
		pthread_t thread;
		long id;

		handled_by = 0;
		thread = spawn(spin_until_handled, 0);
		nap(i / 2 * 10);
		EQ(i % 2 ? pthread_kill(thread, SIGUSR1) : kill(getpid(), SIGUSR1), 0);
		id = join(thread);
		EQ(handled_by, id);
	}
}

CASE(broken_pipe_is_caught)
{
	OK(pipe(fds));
	OK(close(fds[0]));
	handle(SIGPIPE, count_signal, 0);
	FAILS(write(fds[1], "x", 1), EPIPE);
	EQ(caught[SIGPIPE], 1);
}

FATAL_CASE(broken_pipe, SIGPIPE)
{
	OK(pipe(fds));
	OK(close(fds[0]));
	SHOW(write(fds[1], "x", 1));
}

FATAL_CASE(aborting, SIGABRT)
{
	handle(SIGABRT, count_signal, 0);
	abort();
}

FATAL_CASE(unhandled_alarm, SIGALRM)
{
	tick(1000);
	pause();
}

FATAL_CASE(blocked_fault, SIGSEGV)
{
	handle(SIGSEGV, count_signal, 0);
	mask(SIG_BLOCK, SIGSEGV);
	*(volatile char *)bad = 1;
}

FATAL_CASE(no_stack_for_the_handler, SIGSEGV)
{
	handle(SIGSEGV, count_signal, 0);
	overflow();
}

FATAL_CASE(return_without_a_frame, SIGSEGV)
{
	asm volatile("mov $16, %%rsp; syscall" : : "a"(SYS_rt_sigreturn));
}

/* Says "ready", then waits as stdin says, twice over, and names the signal each time. */
ROLE(catcher)
{
	char how = getchar();

	OK(pipe(fds));
	handle_info(SIGINT, record, 0);
	handle_info(SIGTERM, record, 0);
	puts("ready");
	for (int seen = 0; seen < 2; seen++) {
		while (caught[SIGINT] + caught[SIGTERM] == seen)
			if (how == 'p')
				poll(&(struct pollfd){ fds[0], POLLIN }, 1, 500);
		puts(strsignal(last.si_signo));
	}
	exit(7);
}

ROLE(sleeper)
{
	/* Some shells start their commands with it ignored. */
	handle(SIGTSTP, SIG_DFL, 0);
	puts("ready");
	SHOW(getchar());
}

ROLE(inherited)
{
	struct sigaction action;

	OK(sigaction(SIGHUP, NULL, &action));
	CHECK(action.sa_handler == SIG_IGN && is_blocked(SIGUSR2));
	OK(sigaction(SIGPIPE, NULL, &action));
	CHECK(action.sa_handler == SIG_DFL && !is_blocked(SIGTERM));
}
