// SPDX-License-Identifier: MIT OR Apache-2.0
/* Creates the file that it is given, and exits with the errno. */
#include <errno.h>
#include <fcntl.h>

int main(int argc, char **argv)
{
	return creat(argv[argc - 1], 0644) < 0 ? errno : 0;
}
