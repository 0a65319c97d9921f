// SPDX-License-Identifier: MIT OR Apache-2.0
/* The loader by itself, for `limen load`, which runs no code of the objects that it is given. */
#include "load.h"

/* Returns the routine's descriptor, or a negative errno with the reason in why. */
int limen_load_image(const struct image *image, char why[WHY_SIZE])
{
	why[0] = '\0';
	return load_image(image, -1, why);
}
