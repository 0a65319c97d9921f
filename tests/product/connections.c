// SPDX-License-Identifier: MIT OR Apache-2.0
/* Sends bytes over more connections than one batch holds, in a child and then in its parent. */
#include <arpa/inet.h>
#include <assert.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAIRS 150

int main(void)
{
	struct sockaddr_in address = { AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	int listener, status, from[PAIRS], to[PAIRS];
	socklen_t size = sizeof(address);

	if (fork())
		assert(wait(&status) > 0 && !status);
	listener = socket(AF_INET, SOCK_STREAM, 0);
	assert(!bind(listener, (void *)&address, size) && !listen(listener, 1));
	assert(!getsockname(listener, (void *)&address, &size));
	for (int i = 0; i < PAIRS; i++) {
		from[i] = socket(AF_INET, SOCK_STREAM, 0);
		assert(!connect(from[i], (void *)&address, size));
		to[i] = accept(listener, NULL, NULL);
	}
	for (int first = 0; first < 5 * PAIRS; first += PAIRS) {
		for (int i = 0, sent = first; i < PAIRS; i++, sent++)
			assert(write(from[i], &sent, sizeof(sent)) == sizeof(sent));
		for (int i = 0, got; i < PAIRS; i++)
			assert(read(to[i], &got, sizeof(got)) == sizeof(got) && got == first + i);
	}
	for (int i = 0; i < PAIRS; i++)
		close(from[i]);
	for (int i = 0; i < PAIRS; i++)
		assert(read(to[i], &status, 1) == 0);
	puts("all bytes came back");
	return 0;
}
