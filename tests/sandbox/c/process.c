// SPDX-License-Identifier: MIT OR Apache-2.0
/* What a process knows of itself: ids, limits and /proc. */
#include <dirent.h>
#include <limits.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <sys/utsname.h>
#include <termios.h>

#include "case.h"

CASE(ids)
{
	uid_t real, effective, saved;

	SHOW(getuid());
	SHOW(geteuid());
	SHOW(getgid());
	SHOW(getegid());
	SHOW(getgroups(0, NULL));
	SHOW(getppid());
	SHOW(getsid(0));
	EQ(getpgid(0), getpgrp());
	SHOW(getpgrp() == getpid());
	OK(getresuid(&real, &effective, &saved));
	CHECK(real == getuid() && effective == geteuid());
	OK(setuid(getuid()));
	OK(setgid(getgid()));
	SHOW(getpriority(PRIO_PROCESS, 0));
	SHOW(sched_getscheduler(0));
}

CASE(the_machine)
{
	struct utsname name;
	struct sysinfo info;

	OK(uname(&name));
	printf("%s %s\n", name.sysname, name.machine);
	FAILS(uname(bad), EFAULT);
	OK(sysinfo(&info));
	CHECK(info.totalram && info.freeram <= info.totalram);
	EQ(getrandom(buf, 256, 0), 256);
	EQ(getrandom(buf + 256, 256, GRND_NONBLOCK), 256);
	CHECK(memcmp(buf, buf + 256, 256));
	FAILS(getrandom(buf, 1, 0x80), EINVAL);
	FAILS(prctl(9999), EINVAL);
}

CASE(auxiliary_vector)
{
	SHOW(getauxval(AT_PAGESZ));
	SHOW(getauxval(AT_CLKTCK));
	SHOW(getauxval(AT_PHNUM));
	SHOW(getauxval(AT_SECURE));
	SHOW(getauxval(AT_EUID));
	puts((char *)getauxval(AT_EXECFN));
	puts((char *)getauxval(AT_PLATFORM));
	CHECK(memcmp((void *)getauxval(AT_RANDOM), buf, 16));
	CHECK(!memcmp((void *)getauxval(AT_BASE), "\177ELF", 4));
}

CASE(lowering_the_descriptor_limit)
{
	struct rlimit limit = { 8, 16 };
	int fds[2];

	OK(setrlimit(RLIMIT_NOFILE, &limit));
	for (int fd = 3; fd < 8; fd++)
		EQ(open("/dev/null", O_RDONLY), fd);
	FAILS(open("new", O_CREAT, 0600), EMFILE);
	FAILS(access("new", F_OK), ENOENT);
	FAILS(dup(0), EMFILE);
	FAILS(dup2(0, 8), EBADF);
	FAILS(fcntl(0, F_DUPFD, 8), EINVAL);
	OK(close(7));
	FAILS(pipe(fds), EMFILE);
	EQ(dup(0), 7);
	limit.rlim_cur = 17;
	FAILS(setrlimit(RLIMIT_NOFILE, &limit), EINVAL);
	FAILS(getrlimit(99, &limit), EINVAL);
	OK(syscall(SYS_getrlimit, RLIMIT_NOFILE, &limit));
	EQ(limit.rlim_max, 16);
	OK(getrlimit(RLIMIT_STACK, &limit));
	SHOW(limit.rlim_cur);
}

/* Starts with a soft limit of 256, as Redis starts with too few. */
ROLE(raising_the_descriptor_limit)
{
	struct rlimit limit;

	OK(getrlimit(RLIMIT_NOFILE, &limit));
	EQ(limit.rlim_cur, 256);
	limit.rlim_cur = 3000;
	OK(setrlimit(RLIMIT_NOFILE, &limit));
	for (int fd = 3; fd < 3000; fd++)
		EQ(open("/dev/null", O_RDONLY), fd);
	FAILS(dup(0), EMFILE);
}

static int lines_with(const char *path, const char *format)
{
	FILE *file = fopen(path, "r");
	int count = 0;

	CHECK(file);
	while (fgets(buf, sizeof(buf), file))
		count += sscanf(buf, format, buf + sizeof(buf) / 2) == 1;
	return count;
}

CASE(processors_agree)
{
	int count = lines_with("/proc/cpuinfo", "processor : %[0-9]");
	cpu_set_t set;

	OK(sched_getaffinity(0, sizeof(set), &set));
	EQ(lines_with("/proc/stat", "cpu%[0-9]"), count);
	CHECK(CPU_COUNT(&set) >= 1 && CPU_COUNT(&set) <= count);
	CHECK(get_nprocs() >= CPU_COUNT(&set) && get_nprocs() <= count);
	CHECK(CPU_ISSET(OK(sched_getcpu()), &set));
	OK(sched_setaffinity(0, sizeof(set), &set));
	FAILS(sched_getaffinity(0, 1, &set), EINVAL);
	EQ(lines_with("/proc/meminfo", "MemTotal: %[0-9]"), 1);
}

CASE(proc_self)
{
	FILE *file = fopen("/proc/self/stat", "r");
	int pid, parent, fields = 4;
	char name[32];

	CHECK(file);
	EQ(fscanf(file, "%d %31s R %d", &pid, name, &parent), 3);
	CHECK(pid == getpid() && parent == getppid());
	puts(name);
	while (fscanf(file, "%s", buf) == 1)
		if (++fields == 24)
			CHECK(atol(buf) > 0);
	CHECK(fields >= 52);
	buf[OK(readlink("/proc/self/exe", buf, PATH_MAX))] = 0;
	puts(buf);
	GET(OK(open("/proc/self/exe", O_RDONLY)), "\177ELF");
}

static void *idle(void *unused)
{
	return (void *)(long)pause();
}

static int entries(const char *path)
{
	DIR *folder = opendir(path);
	struct dirent *entry;
	int count = 0;

	CHECK(folder);
	while ((entry = readdir(folder)))
		count += entry->d_name[0] != '.';
	OK(closedir(folder));
	return count;
}

CASE(descriptors_and_threads_are_listed)
{
	OK(dup2(OK(open("/dev/null", O_RDONLY)), 40));
	EQ(entries("/proc/self/fd"), 6);
	EQ(entries("/dev/fd/"), 6);
	EQ(readlinkat(OK(open("/proc/self/fd", O_RDONLY)), "40", buf, 100), 9);
	spawn(idle, 0);
	EQ(entries("/proc/self/task"), 2);
}

CASE(locking_memory)
{
	void *page = map_pages(1);

	OK(mlock(page, PAGE));
	OK(munlock(page, PAGE));
	OK(syscall(SYS_mlock2, page, PAGE, MLOCK_ONFAULT));
	FAILS(mlock(bad, PAGE), ENOMEM);
}

/* glibc reads /proc/self/maps for this, on behalf of Rust's runtime among others. */
CASE(bounds_of_the_main_stack)
{
	pthread_attr_t attributes;
	size_t size;
	void *start;

	EQ(pthread_getattr_np(pthread_self(), &attributes), 0);
	EQ(pthread_attr_getstack(&attributes, &start, &size), 0);
	CHECK((size_t)((char *)&size - (char *)start) < size);
}

ROLE(unsupported)
{
	const long calls[] = { SYS_reboot, SYS_mount, SYS_swapon, 1000, -1 };

	for (size_t i = 0; i < 3 * ARRAY_SIZE(calls); i++)
		FAILS(syscall(calls[i % ARRAY_SIZE(calls)], -1L, 0L, 0L, 0L, 0L, 0L), ENOSYS);
}

ROLE(traced)
{
	FAILS(open("missing", O_RDONLY), ENOENT);
	PUT(1, "out\n");
	OK(close(0));
}

ROLE(terminal)
{
	struct termios mode;

	OK(tcgetattr(0, &mode));
	OK(ioctl(0, TIOCGWINSZ, buf));
	puts("ready");
	EQ(read(0, buf, 100), 4);
	EQ(read(0, buf, 100), 6);
	EQ(read(0, buf, 100), 0);
	cfmakeraw(&mode);
	OK(tcsetattr(0, TCSANOW, &mode));
	puts("raw");
	GET(0, "x");
}
