/* SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef SCRIPT_H
#define SCRIPT_H

#define STEPS 400

struct step {
	long nr, a[6];
	long result;	/* or a negative errno */
};

#endif /* SCRIPT_H */
