// SPDX-License-Identifier: MIT OR Apache-2.0
/* /proc for a process's own threads, and for the other processes of its run. */
#include <dirent.h>
#include <elf.h>
#include <sched.h>
#include <stdarg.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/sem.h>
#include <sys/user.h>

#include "case.h"

static char path[PATH_MAX];

static __attribute__((format(printf, 1, 2))) const char *named(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(path, sizeof(path), format, arguments);
	va_end(arguments);
	return path;
}

/* Reads a whole file into buf, and gives its size. */
static long load_at(int folder, const char *name)
{
	int fd = OK(openat(folder, name, O_RDONLY));
	long len = 0, more;

	while ((more = OK(read(fd, buf + len, sizeof(buf) - 1 - len))) > 0)
		len += more;
	buf[len] = 0;
	OK(close(fd));
	return len;
}

static bool has(const char *name, const char *text)
{
	load_at(AT_FDCWD, name);
	return strstr(buf, text);
}

static const char *link_text(const char *name)
{
	buf[OK(readlink(name, buf, PATH_MAX))] = 0;
	return buf;
}

static bool lists(const char *name, long number)
{
	DIR *folder = opendir(name);
	struct dirent *entry;
	bool found = false;

	CHECK(folder);
	while ((entry = readdir(folder)))
		found |= atol(entry->d_name) == number;
	closedir(folder);
	return found;
}

static atomic_int worker_id;

static void *work(void *fd)
{
	mask(SIG_BLOCK, SIGUSR2);
	worker_id = gettid();
	return (void *)read((long)fd, &(char){ 0 }, 1);
}

/* Starts a thread that waits for a byte on the pipe. */
static pthread_t start_worker(int ends[2])
{
	pthread_t thread;

	OK(pipe(ends));
	thread = spawn(work, ends[0]);
	while (!worker_id)
		nap(1);
	return thread;
}

CASE(a_process_sees_what_it_started_with)
{
	long len = load_at(AT_FDCWD, "/proc/self/auxv");
	int same = 0;

	for (unsigned long *entry = (void *)buf; (char *)entry < buf + len; entry += 2)
		if (*entry == AT_ENTRY || *entry == AT_EXECFN || *entry == AT_RANDOM)
			same += entry[1] == getauxval(*entry);
	EQ(same, 3);
	len = load_at(AT_FDCWD, "/proc/self/environ");
	CHECK(memmem(buf, len, "LC_ALL=C", sizeof("LC_ALL=C")));
	load_at(AT_FDCWD, "/proc/self/cmdline");
	CHECK(!strcmp(buf, program_invocation_name));
	/* As servers show what they are doing. */
	memcpy(program_invocation_name, "title", 5);
	CHECK(has("/proc/self/cmdline", "title"));
	CHECK(!strcmp(link_text("/proc/self/cwd"), getcwd(path, sizeof(path))));
	FAILS(open("/proc/self/environ/", O_RDONLY), ENOTDIR);
}

CASE(status_has_the_signal_masks)
{
	for (int number = 1; number < 32; number++)
		signal(number, SIG_DFL);
	signal(SIGPIPE, SIG_IGN);
	handle(SIGUSR1, count_signal, 0);
	mask(SIG_BLOCK, SIGUSR1);
	OK(kill(getpid(), SIGUSR1));
	CHECK(has("/proc/self/status", "ShdPnd:\t0000000000000200\nSigBlk:\t0000000000000200\n"));
	CHECK(strstr(buf, "0001000\nSigCgt:\t0000000000000200\n"));
}

CASE(limits_are_those_that_were_set)
{
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 50, 60 }));
	CHECK(has("/proc/self/limits",
		  "\nMax open files            50                   60                   files "));
}

CASE(descriptors_are_described)
{
	int fd = create("file", "abcdef"), folder = OK(open("/proc/self", O_PATH));
	struct stat status;

	OK(lseek(fd, 4, SEEK_SET));
	OK(fcntl(fd, F_SETFD, FD_CLOEXEC));
	load_at(folder, named("fdinfo/%d", fd));
	CHECK(strstr(buf, "pos:\t4\nflags:\t02100002\n"));
	CHECK(lists("/proc/self/fdinfo", fd));
	OK(lstat(named("/proc/self/fd/%d", fd), &status));
	CHECK(S_ISLNK(status.st_mode));
	FAILS(openat(folder, "fdinfo/99", O_RDONLY), ENOENT);
	CHECK(!strcmp(link_text("/dev/stdin"), "/proc/self/fd/0"));
}

CASE(threads_have_folders_and_names)
{
	int ends[2];
	pthread_t thread = start_worker(ends);
	struct stat status;
	char name[16];

	CHECK(lists("/proc/self/task", worker_id) && has("/proc/self/status", "Threads:\t2\n"));
	OK(stat("/proc/self/task", &status));
	EQ(status.st_nlink, 4);
	EQ(pthread_setname_np(thread, "a) worker"), 0);
	EQ(pthread_getname_np(thread, name, sizeof(name)), 0);
	CHECK(!strcmp(name, "a) worker") && has("/proc/thread-self/comm", "procfs"));
	while (!has(named("/proc/self/task/%d/stat", worker_id), " (a) worker) S "))
		nap(1);
	EQ(atoi(buf), worker_id);
	load_at(OK(open(named("/proc/self/task/%d", worker_id), O_RDONLY)), "status");
	CHECK(strstr(buf, "SigBlk:\t0000000000000800\n"));
	PUT(ends[1], "x");
	join(thread);
	while (access(named("/proc/self/task/%d", worker_id), F_OK) == 0)
		nap(1);
	EQ(errno, ENOENT);
}

/* LeakSanitizer lists the threads with this call. */
CASE(the_older_getdents_has_the_type_last)
{
	long len = OK(syscall(SYS_getdents, OK(open("/proc/self/task", O_RDONLY)), buf, PAGE));
	char *record = buf;

	for (int i = 0; i < 2; i++)
		record += *(short *)(record + 16);
	EQ(record + *(short *)(record + 16) - buf, len);
	EQ(atoi(record + 18), getpid());
	EQ(buf[len - 1], DT_DIR);
}

CASE(another_process_is_seen_from_exec_to_reaping)
{
	int ends[2];
	pid_t pid;

	OK(pipe2(ends, O_CLOEXEC));
	pid = CHILD(OK(execle("/bin/sleep", "a name", "1000", NULL, (char *[]){ "A=b", NULL })));
	OK(close(ends[1]));
	EQ(read(ends[0], buf, 1), 0);
	while (!has(named("/proc/%d/stat", pid), " (sleep) S "))
		nap(1);
	EQ(atoi(strstr(buf, ") S ") + 4), getpid());
	CHECK(lists("/proc", pid) && lists("/proc", getpid()));
	EQ(load_at(AT_FDCWD, named("/proc/%d/cmdline", pid)), 12);
	CHECK(!strcmp(buf, "a name") && !strcmp(buf + 7, "1000"));
	CHECK(has(named("/proc/%d/environ", pid), "A=b"));
	CHECK(strstr(link_text(named("/proc/%d/exe", pid)), "/bin/sleep"));
	CHECK(has(named("/proc/%d/maps", pid), "/bin/sleep\n"));

	OK(kill(pid, SIGSTOP));
	OK(waitpid(pid, NULL, WUNTRACED));
	while (!has(named("/proc/%d/status", pid), "State:\tT"))
		nap(1);
	CHECK(strstr(buf, "Name:\tsleep\n"));
	OK(kill(pid, SIGKILL));
	OK(waitid(P_PID, pid, &(siginfo_t){ 0 }, WEXITED | WNOWAIT));
	CHECK(has(named("/proc/%d/stat", pid), ") Z "));
	EQ(load_at(AT_FDCWD, named("/proc/%d/cmdline", pid)), 0);
	reap(pid);
	FAILS(open(path, O_RDONLY), ENOENT);
	CHECK(!lists("/proc", pid));
}

CASE(the_files_of_another_process_are_seen)
{
	int report[2];
	pid_t pid;

	OK(mkdir("folder", 0700));
	OK(pipe(report));
	pid = CHILD(OK(lseek(OK(dup2(create("file", "text"), 40)), 3, SEEK_SET)); umask(027);
		    OK(chdir("folder")); PUT(report[1], "x"); pause());
	GET(report[0], "x");
	CHECK(has(named("/proc/%d/status", pid), "Umask:\t0027\n"));
	CHECK(lists(named("/proc/%d/fd", pid), 40) && !lists(path, 41));
	FAILS(readlink(named("/proc/%d/fd/41", pid), buf, 9), ENOENT);
	/* What a delegate holds has no name for others. */
	if (readlink(named("/proc/%d/fd/40", pid), buf, 9) >= 0 || errno != EACCES) {
		CHECK(strstr(link_text(path), "/file"));
		HOLDS(path, "text");
		CHECK(has(named("/proc/%d/fdinfo/40", pid), "pos:\t3\nflags:\t0100002\n"));
		CHECK(strstr(link_text(named("/proc/%d/cwd", pid)), "/folder"));
	}
	OK(kill(pid, SIGKILL));
	reap(pid);
}

CASE(the_threads_of_another_process_are_seen)
{
	int report[2], ends[2], tid;
	pid_t pid;

	OK(pipe(report));
	pid = CHILD(EQ(pthread_setname_np(start_worker(ends), "worker"), 0);
		    OK(write(report[1], &worker_id, sizeof(tid))); pause());
	EQ(read(report[0], &tid, sizeof(tid)), sizeof(tid));
	CHECK(lists(named("/proc/%d/task", pid), tid));
	CHECK(has(named("/proc/%d/task/%d/comm", pid, tid), "worker\n"));
	CHECK(has(named("/proc/%d/status", pid), "Threads:\t2\n"));
	OK(kill(pid, SIGKILL));
	reap(pid);
}

CASE(any_way_into_proc_leads_to_the_same)
{
	int fd = create("log", "");

	OK(prctl(PR_SET_NAME, "renamed"));
	OK(symlink("/proc/self/comm", "name"));
	HOLDS("name", "renamed\n");
	OK(symlink(named("/proc/self/fd/%d", fd), "output"));
	PUT(OK(open("output", O_WRONLY)), "text");
	HOLDS("/proc/self/cwd/log", "text");
	OK(symlink("/proc/self/cwd/loop", "loop"));
	FAILS(open("loop", O_RDONLY), ELOOP);
	OK(chdir("/proc/self"));
	HOLDS("comm", "renamed\n");
	CHECK(lists("fd", fd) && has("../self/status", "Name:\trenamed\n"));
}

CASE(ipc_objects_and_limits_are_listed)
{
	int id = OK(semget(IPC_PRIVATE, 1234, 0600));
	struct seminfo limits;

	CHECK(has("/proc/sysvipc/sem", " 600       1234 "));
	OK(semctl(id, 0, IPC_RMID));
	OK(semctl(0, 0, IPC_INFO, &limits));
	load_at(AT_FDCWD, "/proc/sys/kernel/sem");
	EQ(atoi(buf), limits.semmsl);
}

static atomic_long turns;
static atomic_int may_trace;

static void *spin(void *stack)
{
	*(char **)stack = __builtin_frame_address(0);
	worker_id = gettid();
	for (;;)
		turns++;
	return NULL;
}

/* What LeakSanitizer's tracer does. */
static int trace(void *stack)
{
	struct user_regs_struct registers;
	struct iovec room = { &registers, sizeof(registers) };
	long seen;
	int status;

	while (!may_trace)
		sched_yield();
	EQ(getppid(), may_trace);
	if (ptrace(PTRACE_ATTACH, worker_id, 0, 0))
		return errno;
	EQ(syscall(SYS_wait4, worker_id, &status, __WALL, NULL), worker_id);
	CHECK(WIFSTOPPED(status) && WSTOPSIG(status) == SIGSTOP);
	seen = turns;
	OK(ptrace(PTRACE_GETREGSET, worker_id, NT_PRSTATUS, &room));
	CHECK(*(char **)stack - (char *)registers.rsp < PAGE && (char *)registers.rsp <= *(char **)stack);
	syscall(SYS_nanosleep, &(struct timespec){ 0, 20 * MS }, NULL);
	EQ(turns, seen);
	OK(ptrace(PTRACE_DETACH, worker_id, 0, 0));
	while (turns == seen)
		sched_yield();
	return 0;
}

CASE(a_tracer_stops_a_thread_and_reads_its_registers)
{
	const int flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_UNTRACED;
	char *stack;
	int status;
	pid_t pid;

	spawn(spin, (long)&stack);
	while (!turns)
		nap(1);
	pid = OK(clone(trace, (char *)map_pages(64) + 64 * PAGE, flags, &stack));
	prctl(PR_SET_PTRACER, pid);
	may_trace = getpid();
	EQ(waitpid(pid, &status, __WALL), pid);
	if (WEXITSTATUS(status) == EPERM)
		puts("skipped: this machine forbids ptrace");
	else
		EQ(status, 0);
}
