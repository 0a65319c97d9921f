// SPDX-License-Identifier: MIT OR Apache-2.0
/* Guesses the next bit of a pattern with a model that other processes train too. */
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
	char why[256];
	struct limen_sbpf_options options = { sizeof(options), NULL, why, sizeof(why) };
	struct limen_predictor *model;
	uint64_t history = 0;
	int status, wrong = 0;
	bool teaches;

	if (argc != 2)
		errx(2, "usage: service NAME");
	status = limen_predictor_open_named(&options, argv[1], O_RDWR | O_CREAT, 0600, &model);
	teaches = status == 0;
	/* Who may not teach the model may still be allowed to ask it. */
	if (status == -EACCES)
		status = limen_predictor_open_named(&options, argv[1], O_RDONLY, 0, &model);
	if (status < 0)
		errx(1, "%s", why);

	for (int step = 0; step < 1000; step++) {
		uint64_t features[] = { history & 0xf, history & 0xff };
		bool bit = step % 7 < 3;
		int64_t score;

		check(limen_predictor_predict(model, features, 2, &score), "predict");
		wrong += (score >= 0) != bit;
		if (teaches)
			check(limen_predictor_update(model, features, 2, bit), "update");
		history = history << 1 | bit;
	}
	printf("%d wrong of 1000\n", wrong);

	limen_predictor_close(model);
	return 0;
}
