// SPDX-License-Identifier: MIT OR Apache-2.0
/* A trusted image whose two threads do nothing, so that a test can act in its place. */
#include <pthread.h>
#include <unistd.h>

static void *idle(void *unused)
{
	for (;;)
		pause();
	return unused;
}

int main(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, idle, NULL);
	idle(NULL);
}
