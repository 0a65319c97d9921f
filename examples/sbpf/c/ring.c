// SPDX-License-Identifier: MIT OR Apache-2.0
/* Sends each line of stdin to the kernel, which counts them. */
#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <limen/sbpf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct limen_sbpf *count;
static uint64_t totals[2];

static int64_t drain(void)
{
	uint64_t taken;

	if (limen_sbpf_run_in_kernel(count, totals, sizeof(totals), &taken) || (int64_t)taken < 0)
		errx(1, "the ring is damaged");
	return taken;
}

int main(int argc, char **argv)
{
	static char object[1 << 16], message[4096];
	struct limen_sbpf_options options = { sizeof(options), NULL, message, sizeof(message) };
	struct limen_sbpf_code code = { sizeof(code), object, 0, "count", sizeof(totals) };
	struct limen_ring *ring;
	char *line = NULL;
	size_t size = 0;
	ssize_t len;
	FILE *file;

	if (argc != 2)
		errx(2, "usage: ring count.bpf.o");
	file = fopen(argv[1], "rb");
	if (!file)
		err(1, "%s", argv[1]);
	code.object_size = fread(object, 1, sizeof(object), file);
	fclose(file);
	if (limen_ring_open(&options, 1 << 16, &ring) ||
	    limen_sbpf_load(&options, limen_ring_region(ring), &code, &count))
		errx(1, "%s", message);

	while ((len = getline(&line, &size, stdin)) > 0) {
		struct iovec record = { line, len - (line[len - 1] == '\n') };
		int status;

		while ((status = limen_ring_push(ring, &record, 1)) == -EAGAIN)
			drain();
		if (status)
			errx(1, "cannot push a line: %s", strerror(-status));
	}
	while (drain())
		;

	printf("%" PRIu64 " lines, %" PRIu64 " bytes\n", totals[0], totals[1]);
	free(line);
	limen_sbpf_close(count);
	limen_ring_close(ring);
	return 0;
}
