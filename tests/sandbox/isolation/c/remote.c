// SPDX-License-Identifier: MIT OR Apache-2.0
/* Makes the raw system calls that arrive on stdin, a socket, and answers there. */
#include <err.h>
#include <sys/socket.h>

static struct {
	long number;	/* the result, on the way back */
	long site;	/* a "syscall; ret" to use in place of our own, or 0 */
	long pointers;	/* a bit for each argument that is an offset into data */
	long args[6];
	char data[2048];
} call;

extern char own_site[];
asm(".text; own_site: syscall; ret");

static long make(long site, long number, const long *args)
{
	register long r10 asm("r10") = args[3];
	register long r8 asm("r8") = args[4];
	register long r9 asm("r9") = args[5];

	/* The call must step over the red zone. */
	asm volatile("sub $128, %%rsp; call *%[site]; add $128, %%rsp"
		     : "+a"(number)
		     : [site] "b"(site), "D"(args[0]), "S"(args[1]), "d"(args[2]),
		       "r"(r10), "r"(r8), "r"(r9)
		     : "rcx", "r11", "memory", "cc");
	return number;
}

int main(void)
{
	long got;

	while ((got = recv(0, &call, sizeof(call), MSG_WAITALL)) == sizeof(call)) {
		for (int i = 0; i < 6; i++)
			if (call.pointers >> i & 1)
				call.args[i] += (long)call.data;
		call.number = make(call.site ?: (long)own_site, call.number, call.args);
		if (send(0, &call, sizeof(call), 0) != sizeof(call))
			err(1, "send");
	}
	if (got)
		err(1, "recv gives %ld", got);
	return 0;
}
