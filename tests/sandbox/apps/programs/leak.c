// SPDX-License-Identifier: MIT OR Apache-2.0
/* Has the fault that its argument names, while only a running thread knows of one block. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static atomic_int is_holding;

static void *hold(void *unused)
{
	char *volatile block = malloc(55);

	is_holding = 1;
	while (block)
		;
	return unused;
}

static void *lose(void *unused)
{
	char *volatile block = malloc(77);

	block = NULL;
	return block ? unused : NULL;
}

int main(int argc, char **argv)
{
	char *volatile block = malloc(9);
	pthread_t thread;

	pthread_create(&thread, NULL, hold, NULL);
	while (!is_holding)
		;
	if (!strcmp(argv[1], "leak") && !pthread_create(&thread, NULL, lose, NULL))
		pthread_join(thread, NULL);
	block[strcmp(argv[1], "overflow") ? 8 : 9] = 1;
	free(block);
	return 0;
}
