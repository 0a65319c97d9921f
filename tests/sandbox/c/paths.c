// SPDX-License-Identifier: MIT OR Apache-2.0
/* Names, folders and attributes. */
#include <dirent.h>
#include <limits.h>
#include <sys/statfs.h>
#include <sys/time.h>
#include <utime.h>

#include "case.h"

static struct stat about(const char *path)
{
	struct stat st;

	OK(lstat(path, &st));
	return st;
}

static int folder(const char *path)
{
	OK(mkdir(path, 0755));
	return OK(open(path, O_DIRECTORY));
}

CASE(resolution_errors)
{
	create("f", "");
	OK(symlink("loop", "loop"));
	OK(symlink("nowhere", "dangling"));
	FAILS(open("", O_RDONLY), ENOENT);
	FAILS(stat("", (struct stat *)buf), ENOENT);
	FAILS(chdir(""), ENOENT);
	FAILS(unlink(""), ENOENT);
	FAILS(open("missing", O_RDONLY), ENOENT);
	FAILS(open("missing/../f", O_RDONLY), ENOENT);
	FAILS(open("missing/f", O_CREAT, 0600), ENOENT);
	FAILS(open("f/", O_RDONLY), ENOTDIR);
	FAILS(open("f/x", O_RDONLY), ENOTDIR);
	FAILS(open("f/../f", O_RDONLY), ENOTDIR);
	FAILS(open("new/", O_CREAT | O_WRONLY, 0600), EISDIR);
	FAILS(open("loop", O_RDONLY), ELOOP);
	FAILS(open("dangling", O_RDONLY), ENOENT);
	FAILS(open("dangling", O_CREAT | O_EXCL, 0600), EEXIST);
	OK(open("dangling", O_CREAT, 0600));
	OK(access("nowhere", F_OK));
	memset(buf, 'a', NAME_MAX + 1);
	FAILS(open(buf, O_RDONLY), ENAMETOOLONG);
	memset(buf, '/', PATH_MAX);
	buf[0] = '.';
	FAILS(open(buf, O_RDONLY), ENAMETOOLONG);
	buf[PATH_MAX - 1] = 0;
	OK(open(buf, O_RDONLY));
}

CASE(making_and_removing)
{
	OK(mkdir("d/", 0755));
	create("d/f", "");
	OK(symlink("d", "link"));
	FAILS(mkdir("d", 0755), EEXIST);
	FAILS(mkdir(".", 0755), EEXIST);
	FAILS(mkdir("link", 0755), EEXIST);
	FAILS(rmdir("d"), ENOTEMPTY);
	FAILS(rmdir("d/."), EINVAL);
	FAILS(rmdir("d/f"), ENOTDIR);
	FAILS(rmdir("link"), ENOTDIR);
	FAILS(unlink("d"), EISDIR);
	FAILS(unlink("d/f/"), ENOTDIR);
	FAILS(unlinkat(AT_FDCWD, "d/f", 1), EINVAL);
	OK(unlink("link/f"));
	OK(unlink("link"));
	OK(rmdir("d//"));
	FAILS(access("d", F_OK), ENOENT);
}

CASE(renaming)
{
	int dir = folder("d");

	create("a", "A");
	create("b", "B");
	FAILS(rename("a", "d"), EISDIR);
	FAILS(rename("d", "a"), ENOTDIR);
	FAILS(rename("d", "d/e"), EINVAL);
	FAILS(rename("missing", "a"), ENOENT);
	FAILS(renameat2(AT_FDCWD, "a", AT_FDCWD, "b", RENAME_NOREPLACE), EEXIST);
	OK(renameat2(AT_FDCWD, "a", AT_FDCWD, "b", RENAME_EXCHANGE));
	OK(renameat(AT_FDCWD, "a", dir, "c"));
	OK(rename("d", "e"));
	HOLDS("e/c", "B");
	OK(renameat(AT_FDCWD, "b", dir, "c"));
	HOLDS("e/c", "A");
}

CASE(links)
{
	create("f", "text");
	OK(link("f", "hard"));
	EQ(about("f").st_nlink, 2);
	EQ(about("f").st_ino, about("hard").st_ino);
	FAILS(link("f", "hard"), EEXIST);
	OK(symlink("hard", "soft"));
	EQ(readlink("soft", buf, 2), 2);
	CHECK(!strcmp(buf, "ha"));
	FAILS(readlink("f", buf, 10), EINVAL);
	FAILS(readlink("soft", buf, 0), EINVAL);
	FAILS(symlink("", "empty"), ENOENT);
	OK(link("soft", "second"));
	CHECK(S_ISLNK(about("second").st_mode));
	OK(linkat(AT_FDCWD, "soft", AT_FDCWD, "third", AT_SYMLINK_FOLLOW));
	EQ(about("third").st_nlink, 3);
	OK(symlink(realpath("soft", buf), "absolute"));
	HOLDS("absolute", "text");
}

CASE(relative_to_a_descriptor)
{
	int dir = folder("d"), file = create("f", "text");
	struct stat st;

	OK(mkdirat(dir, "sub", 0755));
	PUT(OK(openat(dir, "sub/g", O_CREAT | O_WRONLY, 0600)), "g");
	GET(OK(openat(dir, "../f", O_RDONLY)), "text");
	OK(symlinkat("sub/g", dir, "link"));
	EQ(readlinkat(dir, "link", buf, 100), 5);
	OK(linkat(dir, "sub/g", dir, "hard", 0));
	OK(mkfifoat(dir, "fifo", 0600));
	CHECK(S_ISFIFO(about("d/fifo").st_mode));
	OK(fstatat(dir, "link", &st, 0));
	EQ(st.st_size, 1);
	OK(fstatat(dir, "link", &st, AT_SYMLINK_NOFOLLOW));
	EQ(st.st_size, 5);
	OK(fstatat(file, "", &st, AT_EMPTY_PATH));
	EQ(st.st_size, 4);
	OK(fstatat(AT_FDCWD, "", &st, AT_EMPTY_PATH));
	EQ(st.st_ino, about(".").st_ino);
	FAILS(fstatat(file, "", &st, 0), ENOENT);
	FAILS(fstatat(dir, "link", &st, 1), EINVAL);
	FAILS(openat(file, "x", O_RDONLY), ENOTDIR);
	OK(openat(-1, "/dev/null", O_RDONLY));
	OK(faccessat(OK(open("d", O_PATH)), "hard", R_OK | W_OK, AT_EACCESS));
	OK(unlinkat(dir, "sub/g", 0));
	OK(unlinkat(dir, "sub", AT_REMOVEDIR));
}

CASE(working_directory)
{
	int top = OK(open(".", O_RDONLY));
	size_t len = strlen(getcwd(buf, PATH_MAX));

	folder("d");
	create("d/f", "text");
	OK(symlink("d", "link"));
	FAILS(chdir("d/f"), ENOTDIR);
	OK(chdir("link"));
	HOLDS("f", "text");
	EQ(syscall(SYS_getcwd, buf, PATH_MAX), len + 3);
	FAILS(syscall(SYS_getcwd, buf, len + 2), ERANGE);
	OK(rename("../d", "../e"));
	CHECK(!strcmp(getcwd(buf, PATH_MAX) + len, "/e"));
	OK(unlink("f"));
	OK(unlinkat(top, "e", AT_REMOVEDIR));
	FAILS(syscall(SYS_getcwd, buf, PATH_MAX), ENOENT);
	OK(fchdir(top));
	EQ(strlen(getcwd(buf, PATH_MAX)), len);
}

static int entries_left(DIR *dir)
{
	int count = 0;

	while (readdir(dir))
		count++;
	return count;
}

CASE(listing)
{
	DIR *dir = opendir(".");
	long place;

	for (int i = 0; i < 500; i++) {
		sprintf(buf, "%0100d", i);
		OK(mknod(buf, S_IFREG | 0600, 0));
	}
	rewinddir(dir);
	for (int i = 0; i < 400; i++) {
		struct dirent *entry = readdir(dir);

		EQ(entry->d_type, entry->d_name[0] == '.' ? DT_DIR : DT_REG);
	}
	place = telldir(dir);
	EQ(entries_left(dir), 102);
	seekdir(dir, place);
	EQ(entries_left(dir), 102);
	rewinddir(dir);
	FAILS(getdents64(dirfd(dir), buf, 1), EINVAL);
	EQ(entries_left(dir), 502);
	FAILS(getdents64(create("f", ""), buf, PAGE), ENOTDIR);
}

CASE(modes_and_owners)
{
	int fd;

	umask(027);
	fd = OK(open("f", O_CREAT | O_RDWR, 0666));
	EQ(about("f").st_mode, S_IFREG | 0640);
	EQ(umask(0), 027);
	OK(mkdir("d", 0777));
	EQ(about("d").st_mode & 0777, 0777);
	FAILS(access("f", X_OK), EACCES);
	FAILS(access("f", 8), EINVAL);
	OK(chmod("f", 0700));
	OK(access("f", X_OK));
	OK(fchmod(fd, 0604));
	EQ(about("f").st_mode, S_IFREG | 0604);
	OK(chown("f", geteuid(), -1));
	OK(fchown(fd, -1, getegid()));
	OK(symlink("nowhere", "link"));
	OK(lchown("link", -1, -1));
	FAILS(chown("link", -1, -1), ENOENT);
}

CASE(timestamps)
{
	struct timespec times[] = { { 1000, 0 }, { 2000, 0 } };
	int fd = create("f", "");

	/* No write may land after the call and move the time again. */
	for (int i = 0; i < 50; i++)
		PUT(fd, "x");
	OK(utimensat(AT_FDCWD, "f", times, 0));
	EQ(about("f").st_mtime, 2000);
	times[0].tv_nsec = UTIME_OMIT;
	times[1].tv_nsec = UTIME_NOW;
	OK(futimens(fd, times));
	EQ(about("f").st_atime, 1000);
	CHECK(about("f").st_mtime > 2000);
	times[1].tv_nsec = -1;
	FAILS(futimens(fd, times), EINVAL);
	OK(syscall(SYS_utimes, "f", (struct timeval[]){ { 1, 0 }, { 2, 0 } }));
	EQ(about("f").st_mtime, 2);
	OK(syscall(SYS_utime, "f", &(struct utimbuf){ 3, 4 }));
	EQ(about("f").st_mtime, 4);
}

CASE(other_forms_of_stat)
{
	int fd = create("f", "text");
	struct statfs by_name, by_fd;
	struct statx extended;
	struct stat st;

	OK(statx(AT_FDCWD, "f", 0, STATX_BASIC_STATS, &extended));
	EQ(extended.stx_size, 4);
	OK(statx(fd, "", AT_EMPTY_PATH, STATX_INO, &extended));
	OK(syscall(SYS_stat, "f", &st));
	EQ(extended.stx_ino, st.st_ino);
	OK(syscall(SYS_lstat, "f", &st));
	EQ(st.st_size, 4);
	OK(statfs("f", &by_name));
	OK(fstatfs(fd, &by_fd));
	EQ(by_name.f_type, by_fd.f_type);
	SHOW(by_fd.f_bsize);
}
