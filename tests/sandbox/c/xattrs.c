// SPDX-License-Identifier: MIT OR Apache-2.0
/* Extended attributes and access control lists. */
#include <sys/xattr.h>

#include "case.h"

static void set_or_skip(const char *path, const char *name, const void *value, size_t len)
{
	if (setxattr(path, name, value, len, 0) == 0)
		return;
	EQ(errno, EOPNOTSUPP);
	printf("skipped: the file system has no %s\n", name);
	exit(0);
}

static bool is_listed(long len, const char *name)
{
	return memmem(buf, len, name, strlen(name) + 1);
}

CASE(attributes_are_set_read_listed_and_removed)
{
	int fd = create("file", "");

	set_or_skip("file", "user.colour", "blue", 4);
	EQ(getxattr("file", "user.colour", NULL, 0), 4);
	FAILS(getxattr("file", "user.colour", buf, 3), ERANGE);
	EQ(fgetxattr(fd, "user.colour", buf, sizeof(buf)), 4);
	CHECK(!memcmp(buf, "blue", 4));
	FAILS(fsetxattr(fd, "user.colour", "red", 3, XATTR_CREATE), EEXIST);
	FAILS(fsetxattr(fd, "user.size", "", 0, XATTR_REPLACE), ENODATA);
	OK(fsetxattr(fd, "user.size", "", 0, 0));
	CHECK(is_listed(OK(listxattr("file", buf, sizeof(buf))), "user.size"));
	FAILS(flistxattr(fd, buf, 1), ERANGE);
	OK(fremovexattr(fd, "user.size"));
	OK(removexattr("file", "user.colour"));
	FAILS(getxattr("file", "user.colour", buf, 9), ENODATA);
	FAILS(getxattr("file", "", buf, 9), ERANGE);
	FAILS(getxattr("none", "user.colour", buf, 9), ENOENT);
	FAILS(setxattr("file", "user.big", map_pages(17), 65537, 0), E2BIG);
	FAILS(setxattr("file", "user.bad", bad, 1, 0), EFAULT);
}

CASE(links_are_followed_only_when_asked)
{
	create("file", "");
	OK(symlink("file", "link"));
	set_or_skip("link", "user.colour", "blue", 4);
	EQ(lgetxattr("file", "user.colour", buf, 9), 4);
	FAILS(lgetxattr("link", "user.colour", buf, 9), ENODATA);
	FAILS(lsetxattr("link", "user.colour", "red", 3, 0), EPERM);
	FAILS(lremovexattr("link", "user.colour"), EPERM);
	CHECK(!is_listed(OK(llistxattr("link", buf, sizeof(buf))), "user.colour"));
}

CASE(a_default_acl_is_inherited)
{
	/* A version, then the owner, user 1234, the group, the mask and the others. */
	static const uint32_t acl[] = { 2, 0x70001, -1, 0x60002, 1234, 0x4, -1, 0x60010, -1, 0x20, -1 };
	struct stat status;

	OK(mkdir("folder", 0700));
	set_or_skip("folder", "system.posix_acl_default", acl, sizeof(acl));
	OK(fstat(OK(open("folder/file", O_CREAT | O_WRONLY, 0666)), &status));
	EQ(status.st_mode & 0777, 0660);
	EQ(getxattr("folder/file", "system.posix_acl_access", buf, 99), sizeof(acl));
}
