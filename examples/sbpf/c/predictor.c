// SPDX-License-Identifier: MIT OR Apache-2.0
/* Learns to guess the next bit of a pattern from the last ones, and keeps its model in a file. */
#include <err.h>
#include <errno.h>
#include <limen/sbpf.h>
#include <stdio.h>
#include <string.h>

static void check(int status, const char *what)
{
	if (status < 0)
		errx(1, "%s: %s", what, strerror(-status));
}

int main(int argc, char **argv)
{
	struct limen_predictor *model;
	uint64_t history = 0;
	int status, wrong = 0;

	if (argc != 2)
		errx(2, "usage: predictor MODEL");
	check(limen_predictor_open(NULL, &model), "cannot make a model");
	status = limen_predictor_load(model, argv[1]);
	if (status != -ENOENT)
		check(status, argv[1]);

	for (int step = 0; step < 1000; step++) {
		uint64_t features[] = { history & 0xf, history & 0xff };
		bool bit = step % 7 < 3;
		int64_t score;

		check(limen_predictor_predict(model, features, 2, &score), "predict");
		wrong += (score >= 0) != bit;
		check(limen_predictor_update(model, features, 2, bit), "update");
		history = history << 1 | bit;
	}
	printf("%d wrong of 1000\n", wrong);

	check(limen_predictor_save(model, argv[1]), argv[1]);
	limen_predictor_close(model);
	return 0;
}
