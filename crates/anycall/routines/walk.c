// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Walks a tree depth first and writes a record for each thing of interest.
 *
 * All state is in the caller's struct walk, which src/walk/state.rs mirrors, so
 * the routine can return at any entry and be called again. It returns whenever
 * the caller has to act: to take the records, or to close and reopen folders of
 * a tree that is deeper than the descriptors allowed.
 */
#include <limen/routine.h>

LIMEN_LICENSE("Dual MIT/GPL");

#define LEVELS		32
#define DIRENTS_SIZE	8192
#define RECORDS_SIZE	(256 << 10)
#define MAGIC_WORDS	512

enum flags {
	WANT_STAT = 1,		/* stat every entry, and not only folders */
	WANT_MAGIC = 2,		/* leave out what is not a regular file with the magic */
	ONE_FILE_SYSTEM = 4,
	/* The caller stats or reads the files, so it needs each folder still open. */
	DEFER = 8,
};

enum status {
	NEXT,		/* only inside the routine: go on with the next entry */
	ENTERED,	/* only inside the routine: go on with another folder */
	AGAIN,		/* the records are full, or a signal came */
	CROWDED,	/* close the outermost open folder */
	LEFT,		/* close the innermost folder, which has ended */
	UNMAPPED,	/* nothing was done */
};

enum kind { OTHER, ENTER, LEAVE };
enum action { NONE, STAT, OPEN, LIST, READ };

struct record {
	uint32_t size;		/* with the name */
	int32_t folder;		/* the descriptor that the name is relative to */
	int32_t error;
	uint8_t kind;
	uint8_t type;		/* DT_* */
	uint8_t failed;		/* enum action */
	uint8_t has_stat;
	struct stat stat;
	char name[];
};

struct level {
	int32_t fd;
	uint32_t next;		/* the unread entries, as offsets into dirents */
	uint32_t end;
	uint32_t padding;
	int64_t resume;		/* where to seek to after the subfolder being walked */
	char dirents[DIRENTS_SIZE];
};

struct walk {
	uint64_t flags;
	uint64_t depth;		/* folders entered and not left */
	uint64_t closed;	/* the outermost of them, that the caller has closed */
	uint64_t max_open;
	uint64_t max_depth;
	uint64_t device;
	uint64_t records_size;
	int64_t magic_offset;
	uint64_t magic_size;
	/* Both are zero past magic_size, so whole words can be compared. */
	uint64_t magic[MAGIC_WORDS];
	uint64_t probe[MAGIC_WORDS];
	/* The open folder at depth d is levels[d % LEVELS]. */
	struct level levels[LEVELS];
	/* No record starts past RECORDS_SIZE, and no name is longer than its buffer. */
	char records[RECORDS_SIZE + sizeof(struct record) + DIRENTS_SIZE];
};

_Static_assert(sizeof(struct record) == 160, "the layout is shared");
_Static_assert(sizeof(struct walk) == 541672, "the layout is shared");

#define NAME_OFFSET offsetof(struct dirent64, d_name)

/* An entry of a folder. Only name is an address of the caller's. */
struct entry {
	const char *name;
	unsigned long size;	/* of the dirent */
	int folder;
	uint8_t type;
};

/*
 * Throughout, w is the mapping of the caller's struct walk, and user is its address
 * for system calls. Masks change no value: they show the verifier the bounds.
 */
static struct record *record_in(struct walk *base, const struct walk *w)
{
	return (struct record *)&base->records[w->records_size & (RECORDS_SIZE - 8)];
}

static enum status emit(struct walk *w, const struct entry *entry, enum kind kind,
			enum action failed, bool has_stat)
{
	/* Dirents and records are both multiples of 8 bytes long. */
	unsigned long name_size = entry->size ? entry->size - (NAME_OFFSET & ~7) : 0;
	int error = failed ? errno : 0;
	struct record *record;

	/* Nothing about this entry is recorded yet, so it can start over. */
	if (error == EINTR)
		return AGAIN;
	if (error == EMFILE && w->depth - w->closed > 1)
		return CROWDED;

	record = record_in(w, w);
	record->size = sizeof(*record) + name_size;
	record->folder = entry->folder;
	record->error = error;
	record->kind = kind;
	record->type = entry->type;
	record->failed = failed;
	record->has_stat = has_stat;
	w->records_size += sizeof(*record) + name_size;
	copy_from_user(record->name, name_size & (DIRENTS_SIZE - 1), entry->name);
	return NEXT;
}

static bool is_crowded(const struct walk *w)
{
	return w->depth - w->closed >= w->max_open;
}

static enum status compare(struct walk *w, const struct entry *entry, bool has_stat)
{
	if (w->probe[0] != w->magic[0])
		return NEXT;

	limen_for(i, 1, MAGIC_WORDS + 1) {
		if (i == MAGIC_WORDS || i * sizeof(w->magic[0]) >= w->magic_size)
			return emit(w, entry, OTHER, NONE, has_stat);
		if (w->probe[i] != w->magic[i])
			return NEXT;
	}
	/* A signal has cut the loop short. */
	return AGAIN;
}

static enum status search(struct walk *w, struct walk *user, const struct entry *entry,
			  bool has_stat)
{
	long got;
	int fd;

	/* The flags are for a file that has become a link or a FIFO since it was listed. */
	fd = openat(entry->folder, entry->name,
		    O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
	if (fd < 0)
		return emit(w, entry, OTHER, READ, has_stat);

	got = pread(fd, user->probe, w->magic_size, w->magic_offset);
	if (got < 0) {
		int error = errno;

		close(fd);
		errno = error;
		return emit(w, entry, OTHER, READ, has_stat);
	}
	close(fd);

	return got == w->magic_size ? compare(w, entry, has_stat) : NEXT;
}

static enum status enter(struct walk *w, const struct entry *entry)
{
	struct level *level;
	int fd;

	if (w->depth >= w->max_depth ||
	    (w->flags & ONE_FILE_SYSTEM && record_in(w, w)->stat.st_dev != w->device))
		return w->flags & WANT_MAGIC ? NEXT : emit(w, entry, OTHER, NONE, true);
	if (is_crowded(w))
		return CROWDED;

	fd = openat(entry->folder, entry->name, O_RDONLY | O_CLOEXEC | O_DIRECTORY | O_NOFOLLOW);
	if (fd < 0)
		return emit(w, entry, OTHER, OPEN, true);

	level = &w->levels[w->depth++ % LEVELS];
	level->fd = fd;
	level->next = 0;
	level->end = 0;
	emit(w, entry, ENTER, NONE, true);
	return ENTERED;
}

static enum status visit(struct walk *w, struct walk *user, struct entry *entry)
{
	bool has_stat = entry->type == DT_DIR || entry->type == DT_UNKNOWN ||
			(w->flags & (WANT_STAT | DEFER)) == WANT_STAT;

	if (has_stat) {
		if (fstatat(entry->folder, entry->name, &record_in(user, w)->stat,
			    AT_SYMLINK_NOFOLLOW) < 0)
			return emit(w, entry, OTHER, STAT, false);
		entry->type = IFTODT(record_in(w, w)->stat.st_mode);
		if (entry->type == DT_DIR)
			return enter(w, entry);
	}

	if (w->flags & WANT_MAGIC) {
		if (entry->type != DT_REG)
			return NEXT;
		if (is_crowded(w))
			return CROWDED;
		if (!(w->flags & DEFER))
			return search(w, user, entry, has_stat);
	}
	return emit(w, entry, OTHER, NONE, has_stat);
}

/* Read on in the innermost folder, or leave it. */
static enum status refill(struct walk *w, struct level *level, char *dirents)
{
	struct entry none = { .folder = level->fd, .type = DT_DIR };
	long got = getdents64(level->fd, dirents, DIRENTS_SIZE);
	enum status status;

	if (got > 0) {
		level->next = 0;
		level->end = got;
		return ENTERED;
	}

	/* A folder that was removed while open has ended, as for readdir(). */
	status = emit(w, &none, LEAVE, got < 0 && errno != ENOENT ? LIST : NONE, false);
	if (status != NEXT)
		return status;
	if (w->flags & DEFER || w->depth - w->closed == 1)
		return LEFT;
	close(level->fd);
	w->depth--;
	return ENTERED;
}

static bool is_dot_or_dot_dot(const char *name)
{
	return name[0] == '.' && (!name[1] || (name[1] == '.' && !name[2]));
}

/* Go on in the innermost folder until that changes or the caller has to act. */
static enum status walk_level(struct walk *w, struct walk *user)
{
	unsigned long index = (w->depth - 1) % LEVELS;
	struct level *level = &w->levels[index];
	char *dirents = user->levels[index].dirents;

	limen_for(step, 0, LONG_MAX) {
		unsigned long next = level->next;
		const struct dirent64 *dirent;
		enum status status = NEXT;
		struct entry entry;

		if (w->records_size >= RECORDS_SIZE)
			break;
		if (next >= level->end)
			return refill(w, level, dirents);

		dirent = (struct dirent64 *)&level->dirents[next & (DIRENTS_SIZE - 8)];
		entry = (struct entry){
			.name = dirents + next + NAME_OFFSET,
			.size = dirent->d_reclen,
			.folder = level->fd,
			.type = dirent->d_type,
		};
		if (!is_dot_or_dot_dot(dirent->d_name))
			status = visit(w, user, &entry);

		if (status <= ENTERED) {
			level->next += dirent->d_reclen;
			level->resume = dirent->d_off;
		}
		if (status != NEXT)
			return status;
	}
	return AGAIN;
}

long limen_walk(struct walk *user)
{
	struct walk *w = map(user, sizeof(*w));
	enum status status = AGAIN;

	if (!w)
		return UNMAPPED;
	limen_for(step, 0, LONG_MAX) {
		status = walk_level(w, user);
		if (status != ENTERED)
			break;
	}
	unmap(w);
	return status == ENTERED ? AGAIN : status;
}
