// SPDX-License-Identifier: MIT OR Apache-2.0
/* fork, exec and wait; groups, sessions and credentials; signals between processes. */
#include <grp.h>
#include <spawn.h>
#include <sys/resource.h>

#include "case.h"

#define SELF "/proc/self/exe"

static void forever(void)
{
	for (;;)
		pause();
}

static void *idle(void *unused)
{
	forever();
	return NULL;
}

static void *spin(void *unused)
{
	for (;;)
		asm volatile("");
	return NULL;
}

static void *echo(void *arg)
{
	return arg;
}

static void *open_and_close(void *unused)
{
	for (;;)
		close(open("/dev/null", O_RDONLY));
	return NULL;
}

CASE(a_child_is_a_copy)
{
	pid_t parent = getpid(), pid;
	static int value = 1;

	pid = CHILD(EQ(getppid(), parent); CHECK(getpid() != parent); EQ(gettid(), getpid());
		    EQ(value, 1); value = 2; _exit(7));
	EQ(reap(pid), 7 << 8);
	EQ(value, 1);
	FAILS(wait(NULL), ECHILD);
	pid = OK(syscall(SYS_fork));
	if (!pid)
		_exit(reap(CHILD(_exit(3))) >> 8);
	EQ(reap(pid), 3 << 8);
}

CASE(many_children)
{
	int sum = 0, status;

	for (int i = 1; i <= 20; i++)
		CHILD(_exit(i));
	while (wait(&status) > 0)
		sum += WEXITSTATUS(status);
	EQ(sum, 210);
}

CASE(fork_among_threads)
{
	spawn(idle, 0);
	spawn(open_and_close, 0);
	for (int i = 0; i < 10; i++)
		EQ(reap(CHILD(EQ(join(spawn(echo, 5)), 5); close(create("f", "x")))), 0);
}

CASE(what_a_child_does_not_get)
{
	char *kept = map_pages(1), *withheld = map_pages(1);
	sigset_t set;

	OK(madvise(withheld, PAGE, MADV_DONTFORK));
	mask(SIG_BLOCK, SIGUSR1);
	raise(SIGUSR1);
	alarm(1000);
	EQ(reap(CHILD(OK(sigpending(&set)); CHECK(!sigismember(&set, SIGUSR1)); EQ(alarm(0), 0);
		      OK(msync(kept, PAGE, 0)); FAILS(msync(withheld, PAGE, 0), ENOMEM))), 0);
}

CASE(how_children_end)
{
	struct rusage usage;
	siginfo_t info;
	pid_t pid;
	int status;

	OK(setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 }));
	EQ(WTERMSIG(reap(CHILD(*(volatile int *)bad = 0))), SIGSEGV);
	EQ(reap(CHILD(raise(SIGTERM))), SIGTERM);
	EQ(reap(CHILD(raise(SIGKILL))), SIGKILL);
	EQ(reap(CHILD(_exit(143))), 143 << 8);
	pid = CHILD(spin(NULL));
	EQ(waitpid(pid, NULL, WNOHANG), 0);
	OK(kill(pid, SIGKILL));
	OK(waitid(P_PID, pid, &info, WEXITED | WNOWAIT));
	CHECK(info.si_pid == pid && info.si_code == CLD_KILLED && info.si_status == SIGKILL);
	OK(kill(pid, 0));
	EQ(reap(pid), SIGKILL);
	FAILS(kill(pid, 0), ESRCH);
	pid = CHILD({
		while (now(CLOCK_PROCESS_CPUTIME_ID) < 30 * MS)
			;
	});
	EQ(wait4(pid, &status, 0, &usage), pid);
	CHECK(usage.ru_utime.tv_sec || usage.ru_utime.tv_usec + usage.ru_stime.tv_usec > 20000);
	OK(getrusage(RUSAGE_CHILDREN, &usage));
	CHECK(usage.ru_maxrss > 0);
	FAILS(waitid(P_ALL, 0, &info, 0), EINVAL);
}

static siginfo_t last;

static void keep(int signal, siginfo_t *info, void *context)
{
	last = *info;
	caught[signal]++;
}

CASE(sigchld)
{
	pid_t pid;

	handle_info(SIGCHLD, keep, SA_RESTART);
	pid = CHILD(_exit(9));
	EQ(reap(pid), 9 << 8);
	while (!caught[SIGCHLD])
		nap(1);
	CHECK(last.si_pid == pid && last.si_code == CLD_EXITED && last.si_status == 9);
	handle(SIGCHLD, SIG_IGN, 0);
	CHILD(nap(10));
	FAILS(wait(NULL), ECHILD);
}

CASE(signals_between_processes)
{
	pid_t parent = getpid(), pid;
	int fds[2];

	handle_info(SIGUSR1, keep, SA_RESTART);
	handle_info(SIGRTMIN, keep, SA_RESTART);
	OK(pipe(fds));
	pid = CHILD({
		OK(kill(parent, SIGUSR1));
		PUT(fds[1], "x");
		while (caught[SIGRTMIN] < 3)
			nap(1);
		CHECK(last.si_pid == parent && last.si_code == SI_QUEUE);
		EQ(last.si_int, 2);
	});
	GET(fds[0], "x");
	EQ(caught[SIGUSR1], 1);
	CHECK(last.si_pid == pid && last.si_code == SI_USER && last.si_uid == getuid());
	FAILS(kill(pid, 65), EINVAL);
	for (int i = 0; i < 3; i++)
		OK(sigqueue(pid, SIGRTMIN, (union sigval){ i }));
	EQ(reap(pid), 0);
}

CASE(stopping_and_continuing)
{
	pid_t pid = CHILD(forever());
	int status;

	OK(setpgid(pid, pid));
	for (int i = 0; i < 4; i++) {
		int signal = i % 2 ? SIGSTOP : SIGTSTP;

		OK(kill(pid, signal));
		EQ(waitpid(pid, &status, WUNTRACED), pid);
		CHECK(WIFSTOPPED(status) && WSTOPSIG(status) == signal);
		OK(kill(pid, SIGCONT));
		EQ(waitpid(pid, &status, WCONTINUED), pid);
		CHECK(WIFCONTINUED(status));
	}
	OK(kill(pid, SIGSTOP));
	OK(kill(pid, SIGKILL));
	EQ(reap(pid), SIGKILL);
	pid = CHILD(raise(SIGSTOP); _exit(4));
	EQ(waitpid(pid, &status, WUNTRACED), pid);
	OK(kill(pid, SIGCONT));
	EQ(reap(pid), 4 << 8);
}

CASE(groups_and_sessions)
{
	pid_t leader = CHILD(forever()), member = CHILD(forever()), group = getpgrp();

	EQ(getpgid(leader), group);
	EQ(getsid(leader), getsid(0));
	OK(setpgid(leader, 0));
	OK(setpgid(member, leader));
	EQ(getpgid(member), leader);
	OK(kill(-leader, SIGTERM));
	CHECK(waitpid(-leader, NULL, 0) > 0 && waitpid(-leader, NULL, 0) > 0);
	FAILS(kill(-leader, 0), ESRCH);
	FAILS(setpgid(0, leader), EPERM);
	FAILS(setsid(), EPERM);
	EQ(reap(CHILD(EQ(getpgrp(), group); EQ(setsid(), getpid()); EQ(getsid(0), getpid());
		      EQ(getpgrp(), getpid()); FAILS(setsid(), EPERM))), 0);
	member = CHILD(forever());
	handle(SIGUSR1, count_signal, 0);
	OK(kill(0, SIGUSR1));
	EQ(caught[SIGUSR1], 1);
	EQ(reap(member), SIGUSR1);
}

CASE(an_orphan_goes_on)
{
	CHILD({
		pid_t parent = getpid();

		OK(setsid());
		CHILD({
			while (getppid() == parent)
				nap(1);
			nap(50);
			puts("a daemon");
		});
	});
}

ROLE(executed)
{
	struct sigaction action;
	int fd = OK(open("/proc/self/cmdline", O_RDONLY));

	printf("%s %ld\n", getenv("A"), read(fd, buf, 100));
	EQ(getpid(), atoi(getenv("PID")));
	EQ(gettid(), getpid());
	GET(10, "cd");
	FAILS(close(11), EBADF);
	OK(sigaction(SIGUSR1, NULL, &action));
	CHECK(action.sa_handler == SIG_DFL);
	OK(sigaction(SIGUSR2, NULL, &action));
	CHECK(action.sa_handler == SIG_IGN);
	CHECK(alarm(0) > 0);
	FAILS(msync((void *)0x10000000, PAGE, 0), ENOMEM);
}

static void *execute(void *by_descriptor)
{
	char pid[32], *arguments[] = { "name", "executed", NULL }, *variables[] = { "A=b", pid, NULL };

	sprintf(pid, "PID=%d", getpid());
	OK(dup2(create("f", "abcd"), 10));
	OK(dup3(10, 11, O_CLOEXEC));
	GET(10, "ab");
	handle(SIGUSR1, count_signal, 0);
	handle(SIGUSR2, SIG_IGN, 0);
	alarm(1000);
	OK(mmap((void *)0x10000000, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
	if (by_descriptor)
		OK(syscall(SYS_execveat, open(SELF, O_PATH), "", arguments, variables, AT_EMPTY_PATH));
	return (void *)OK(execve(SELF, arguments, variables));
}

CASE(exec)
{
	EQ(reap(CHILD(execute(NULL))), 0);
	execute("");
}

CASE(exec_from_a_thread)
{
	spawn(idle, 0);
	spawn(spin, 0);
	spawn(execute, 0);
	forever();
}

static void script(const char *path, const char *text)
{
	OK(close(create(path, text)));
	OK(chmod(path, 0755));
}

CASE(exec_failures_and_scripts)
{
	char *large = memset(calloc(1, MIB), 'x', MIB - 1);

	script("text", "echo");
	script("lost", "#!/no/such/shell\n");
	script("loop", "#!./loop\n");
	script("good", "#!/bin/sh -e\necho $0 $1 | cat\n");
	OK(close(create("plain", "#!/bin/sh\n")));
	FAILS(execl("missing", "x", NULL), ENOENT);
	FAILS(execl("text", "x", NULL), ENOEXEC);
	FAILS(execl("lost", "x", NULL), ENOENT);
	FAILS(execl("loop", "x", NULL), ELOOP);
	FAILS(execl("plain", "x", NULL), EACCES);
	FAILS(execl(".", "x", NULL), EACCES);
	FAILS(execl("good", large, NULL), E2BIG);
	FAILS(execv("good", bad), EFAULT);
	OK(execl("good", "x", "y", NULL));
}

CASE(spawning)
{
	char *const *arguments = (char *[]){ "sh", "-c", "exit 5", NULL };
	volatile int told = 0;
	pid_t pid;

	EQ(posix_spawnp(&pid, "sh", NULL, NULL, arguments, environ), 0);
	EQ(reap(pid), 5 << 8);
	EQ(posix_spawn(&pid, "missing", NULL, NULL, arguments, environ), ENOENT);
	EQ(system("echo a | tr a b; exit 2"), 2 << 8);
	pid = vfork();
	if (!pid) {
		told = 1;
		_exit(0);
	}
	EQ(told, 1);
	EQ(reap(pid), 0);
}

static void drop(void)
{
	pid_t parent = getppid();
	uid_t real, effective, saved;
	gid_t group = 65533;

	spawn(idle, 0);
	OK(setgroups(1, &group));
	OK(setregid(1, 2));
	OK(setresgid(-1, 3, 4));
	OK(getresgid(&real, &effective, &saved));
	CHECK(real == 1 && effective == 3 && saved == 4);
	OK(setgid(65534));
	OK(setreuid(-1, 65534));
	FAILS(open("private", O_RDONLY), EACCES);
	OK(setresuid(-1, 0, -1));
	HOLDS("private", "x");
	OK(setuid(65534));
	CHECK(getuid() == 65534 && getegid() == 65534 && getgroups(1, &group) == 1);
	FAILS(open("private", O_RDONLY), EACCES);
	FAILS(setuid(0), EPERM);
	FAILS(kill(parent, SIGTERM), EPERM);
	OK(execlp("id", "id", "-G", NULL));
}

static void try_to_become_root(void)
{
	if (!geteuid()) {
		OK(setgid(65534));
		OK(setuid(65534));
	}
	FAILS(setuid(0), EPERM);
	FAILS(setgroups(0, NULL), EPERM);
	FAILS(setregid(0, 0) & setresgid(0, 0, 0) & setreuid(0, 0) & setresuid(0, 0, 0), EPERM);
	OK(getresgid((gid_t *)buf, (gid_t *)buf, (gid_t *)buf));
}

CASE(an_ordinary_user_cannot_become_root)
{
	EQ(reap(CHILD(try_to_become_root())), 0);
}

CASE(dropping_credentials)
{
	if (geteuid()) {
		puts("skipped: only root can change its user");
		return;
	}
	OK(fchmod(create("private", "x"), 0600));
	EQ(reap(CHILD(drop())), 0);
	HOLDS("private", "x");
}
