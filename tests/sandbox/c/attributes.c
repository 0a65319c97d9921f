// SPDX-License-Identifier: MIT OR Apache-2.0
/* Capabilities, prctl(), personalities, and a process that looks into itself. */
#include <linux/capability.h>
#include <sys/auxv.h>
#include <sys/fsuid.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/utsname.h>

#include "case.h"

#define GET_AUXV 0x41555856

CASE(capabilities)
{
	struct __user_cap_header_struct header = { 0 };
	struct __user_cap_data_struct sets[2];

	FAILS(syscall(SYS_capget, &header, sets), EINVAL);
	EQ(header.version, _LINUX_CAPABILITY_VERSION_3);
	OK(syscall(SYS_capget, &header, sets));
	EQ(!!(sets[0].effective & 1 << CAP_SETUID), !geteuid());
	OK(syscall(SYS_capset, &header, sets));
	EQ(setfsuid(-1), geteuid());
	EQ(setfsgid(-1), getegid());
	if (!geteuid())
		OK(setuid(65534));
	OK(syscall(SYS_capget, &header, sets));
	EQ(sets[0].permitted | sets[1].permitted, 0);
	sets[0].permitted = 1 << CAP_CHOWN;
	FAILS(syscall(SYS_capset, &header, sets), EPERM);
	FAILS(prctl(PR_CAPBSET_DROP, CAP_CHOWN), EPERM);
	/* Both are wrong, so that no clock is set even where the check of privilege fails. */
	FAILS(syscall(SYS_settimeofday, &(struct timeval){ 0, -1 }, NULL), EINVAL);
	FAILS(clock_settime(CLOCK_MONOTONIC, &(struct timespec){ 0 }), EINVAL);
}

CASE(auxiliary_vector)
{
	unsigned long words[128] = { 0 };
	int found = 0;

	if (prctl(GET_AUXV, words, sizeof(words), 0, 0) < 0 && errno == EINVAL) {
		puts("skipped: this kernel has no PR_GET_AUXV");
		return;
	}
	for (unsigned long *at = words; *at; at += 2)
		if (*at == AT_ENTRY || *at == AT_PHDR || *at == AT_EXECFN || *at == AT_RANDOM)
			found += at[1] == getauxval(*at);
	EQ(found, 4);
}

static void *reset_slack(void *unused)
{
	OK(prctl(PR_SET_TIMERSLACK, 1));
	OK(prctl(PR_SET_TIMERSLACK, 0));
	return (void *)(long)prctl(PR_GET_TIMERSLACK);
}

CASE(options)
{
	EQ(prctl(PR_GET_DUMPABLE), 1);
	OK(prctl(PR_SET_DUMPABLE, 0));
	EQ(prctl(PR_GET_DUMPABLE), 0);
	FAILS(prctl(PR_SET_DUMPABLE, 2), EINVAL);
	FAILS(prctl(PR_SET_NO_NEW_PRIVS, 0, 0, 0, 0), EINVAL);
	EQ(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_IS_SET, CAP_CHOWN, 0, 0), 0);
	OK(prctl(PR_SET_TIMERSLACK, 70000));
	EQ(join(spawn(reset_slack, 0)), 70000);
}

CASE(personalities)
{
	struct timeval timeout = { 0, 1000 };
	struct utsname name;

	EQ(personality(PER_LINUX32 | UNAME26 | STICKY_TIMEOUTS), 0);
	OK(uname(&name));
	printf("%s %.4s\n", name.machine, name.release);
	EQ(syscall(SYS_select, 0, NULL, NULL, NULL, &timeout), 0);
	EQ(timeout.tv_usec, 1000);
}

CASE(looking_into_itself)
{
	char *pages = map_pages(2);
	struct iovec here = { buf, 2 * PAGE }, there = { pages, 2 * PAGE };
	int fd = create("f", "");

	OK(munmap(pages + PAGE, PAGE));
	pages[7] = 'a';
	EQ(process_vm_readv(getpid(), &here, 1, &there, 1, 0), PAGE);
	EQ(buf[7]++, 'a');
	EQ(process_vm_writev(getpid(), &here, 1, &there, 1, 0), PAGE);
	EQ(pages[7], 'b');
	EQ(syscall(SYS_kcmp, getpid(), getpid(), 0, fd, dup(fd)), 0);
	CHECK(syscall(SYS_kcmp, getpid(), getpid(), 0, fd, open("f", O_RDONLY)) > 0);
}
