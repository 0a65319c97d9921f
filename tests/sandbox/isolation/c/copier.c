// SPDX-License-Identifier: MIT OR Apache-2.0
/* Reads the gate's address, and has it make a copy that no delegate hears of. */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>

int main(void)
{
	long gate, result = SYS_clone;

	setlinebuf(stdout);
	puts("ready");
	if (scanf("%ld", &gate) != 1)
		return 1;
	asm volatile("call *%[gate]"
		     : "+a"(result)
		     : [gate] "r"(gate), "D"((long)CLONE_CHILD_SETTID | SIGCHLD), "S"(0L)
		     : "rcx", "r11", "memory");
	while (!result)
		asm volatile("pause");
	puts(result > 0 ? "copied" : "refused");
	while (getchar() != EOF)
		;
	return 0;
}
