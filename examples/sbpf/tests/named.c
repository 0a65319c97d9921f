// SPDX-License-Identifier: MIT OR Apache-2.0
/* The results and errors of the C functions for named models. */
#include <assert.h>
#include <errno.h>
#include <limen/sbpf.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

static const uint64_t features[] = { 1, 2 };

static int open_named(const char *name, int flags, struct limen_predictor **model)
{
	return limen_predictor_open_named(NULL, name, flags, 0600, model);
}

/* A child does not inherit the model, but can open it. */
static void update_in_a_child(struct limen_predictor *model)
{
	int status;

	if (!fork()) {
		assert(limen_predictor_update(model, features, 2, true) == -ECHILD);
		assert(!open_named("first", O_RDWR | O_CLOEXEC, &model));
		assert(limen_predictor_update(model, features, 2, true) == 1);
		_exit(0);
	}
	assert(wait(&status) > 0 && status == 0);
}

int main(void)
{
	struct limen_sbpf_options blessed = { .size = sizeof(blessed), .library = "vm.so" };
	struct limen_predictor *writer, *reader, *none;
	int64_t score;

	assert(open_named("first", O_RDWR, &none) == -ENOENT && !none);
	assert(!open_named("first", O_RDWR | O_CREAT | O_EXCL, &writer));
	assert(open_named("first", O_RDWR | O_CREAT | O_EXCL, &none) == -EEXIST);
	assert(open_named("first", O_WRONLY, &none) == -EINVAL);
	assert(open_named("first", O_RDONLY | O_CREAT, &none) == -EINVAL);
	assert(open_named(NULL, O_RDWR, &none) == -EFAULT);
	assert(limen_predictor_open_named(&blessed, "first", O_RDWR, 0, &none) == -EINVAL);

	assert(!limen_predictor_publish(writer, "second", 0400));
	assert(!open_named("second", O_RDONLY, &reader));
	update_in_a_child(writer);
	assert(limen_predictor_update(reader, features, 2, true) == -EBADF);

	assert(!limen_predictor_unlink("first") && !limen_predictor_unlink("second"));
	assert(limen_predictor_unlink("first") == -ENOENT);
	assert(limen_predictor_unlink(NULL) == -EFAULT);
	limen_predictor_close(writer);
	assert(!limen_predictor_predict(reader, features, 2, &score) && score == 2);
	limen_predictor_close(reader);
	puts("done");
	return 0;
}
