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
	/* With DEFER, leave folders for the caller to close, so that it gets larger batches. */
	DEFER_CLOSE = 16,
};

enum status {
	/* Only inside the routine: */
	SKIP,		/* there is nothing to record */
	RECORD,
	/* For the caller: */
	AGAIN,		/* the records are full, the steps are used up, or a signal came */
	TOO_MANY_OPEN,	/* close the outermost open folder */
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

/* The entry at hand. Helpers say here what became of it, and one place records that. */
struct entry {
	const char *name;	/* an address of the caller's */
	uint64_t size;		/* of its dirent; 0 if this is about the folder itself */
	int32_t folder;
	int32_t error;
	uint8_t kind;
	uint8_t type;
	uint8_t failed;
	uint8_t has_stat;
};

struct walk {
	uint64_t flags;
	uint64_t depth;		/* folders entered and not left */
	uint64_t closed;	/* the outermost of them, that the caller has closed */
	uint64_t unclosed;	/* folders left and still open: the first LEAVE records' */
	uint64_t max_open;
	uint64_t max_depth;
	int64_t max_steps;	/* in one run, so that the caller can change the engine */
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

	/* The routine's own. As locals, each store to them would cost a barrier. */
	struct walk *user;
	struct entry entry;
};

_Static_assert(sizeof(struct record) == 160, "the layout is shared");
_Static_assert(sizeof(struct walk) == 541728, "the layout is shared");

#define NAME_OFFSET offsetof(struct dirent64, d_name)

/*
 * Throughout, w is the mapping of the caller's struct walk, and w->user is its address
 * for system calls. Masks change no value: they show the verifier the bounds.
 */
static struct record *record_in(struct walk *base, const struct walk *w)
{
	return (struct record *)&base->records[w->records_size & (RECORDS_SIZE - 8)];
}

static enum status fail(struct walk *w, enum action action)
{
	w->entry.failed = action;
	w->entry.error = errno;
	return RECORD;
}

static bool is_crowded(const struct walk *w)
{
	return w->depth - w->closed + w->unclosed >= w->max_open;
}

/* How to have the caller free a descriptor. It closes the deferred ones anyway. */
static enum status make_room(const struct walk *w)
{
	return w->unclosed ? AGAIN : TOO_MANY_OPEN;
}

static enum status compare(const struct walk *w)
{
	if (w->probe[0] != w->magic[0])
		return SKIP;

	limen_for(i, 1, MAGIC_WORDS + 1) {
		if (i == MAGIC_WORDS || i * sizeof(w->magic[0]) >= w->magic_size)
			return RECORD;
		if (w->probe[i] != w->magic[i])
			return SKIP;
	}
	/* A signal has cut the loop short. */
	return AGAIN;
}

static enum status search(struct walk *w)
{
	/* The flags are for a file that has become a link or a FIFO since it was listed. */
	int fd = openat(w->entry.folder, w->entry.name,
			O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
	long got;

	if (fd < 0)
		return fail(w, READ);
	got = pread(fd, w->user->probe, w->magic_size, w->magic_offset);
	if (got < 0)
		fail(w, READ);
	close(fd);

	if (got < 0)
		return RECORD;
	return got == w->magic_size ? compare(w) : SKIP;
}

static enum status enter(struct walk *w)
{
	struct level *level;
	int fd;

	if (w->depth >= w->max_depth ||
	    (w->flags & ONE_FILE_SYSTEM && record_in(w, w)->stat.st_dev != w->device))
		return w->flags & WANT_MAGIC ? SKIP : RECORD;
	if (is_crowded(w))
		return make_room(w);

	fd = openat(w->entry.folder, w->entry.name,
		    O_RDONLY | O_CLOEXEC | O_DIRECTORY | O_NOFOLLOW);
	if (fd < 0)
		return fail(w, OPEN);

	level = &w->levels[w->depth++ % LEVELS];
	level->fd = fd;
	level->next = 0;
	level->end = 0;
	w->entry.kind = ENTER;
	return RECORD;
}

static enum status visit(struct walk *w)
{
	if (w->entry.type == DT_DIR || w->entry.type == DT_UNKNOWN ||
	    (w->flags & (WANT_STAT | DEFER)) == WANT_STAT) {
		if (fstatat(w->entry.folder, w->entry.name, &record_in(w->user, w)->stat,
			    AT_SYMLINK_NOFOLLOW) < 0)
			return fail(w, STAT);
		w->entry.has_stat = true;
		w->entry.type = IFTODT(record_in(w, w)->stat.st_mode);
		if (w->entry.type == DT_DIR)
			return enter(w);
	}

	if (!(w->flags & WANT_MAGIC))
		return RECORD;
	if (w->entry.type != DT_REG)
		return SKIP;
	if (is_crowded(w))
		return make_room(w);
	return w->flags & DEFER ? RECORD : search(w);
}

/* Read on in the innermost folder, or find that it has ended. */
static enum status refill(struct walk *w, struct level *level, char *dirents)
{
	long got = getdents64(level->fd, dirents, DIRENTS_SIZE);

	if (got > 0) {
		level->next = 0;
		level->end = got;
		return SKIP;
	}
	w->entry.kind = LEAVE;
	/* A folder that was removed while open has ended, as for readdir(). */
	return got < 0 && errno != ENOENT ? fail(w, LIST) : RECORD;
}

static enum status write_record(struct walk *w)
{
	/* Dirents and records are both multiples of 8 bytes long. */
	size_t name_size = w->entry.size ? w->entry.size - (NAME_OFFSET & ~7) : 0;
	struct record *record;

	/* Nothing about this entry is recorded yet, so it can start over. */
	if (w->entry.error == EINTR)
		return AGAIN;
	if (w->entry.error == EMFILE && w->depth - w->closed + w->unclosed > 1)
		return make_room(w);

	record = record_in(w, w);
	record->size = sizeof(*record) + name_size;
	record->folder = w->entry.folder;
	record->error = w->entry.error;
	record->kind = w->entry.kind;
	record->type = w->entry.type;
	record->failed = w->entry.failed;
	record->has_stat = w->entry.has_stat;
	w->records_size += sizeof(*record) + name_size;
	copy_from_user(record->name, name_size & (DIRENTS_SIZE - 1), w->entry.name);
	return RECORD;
}

static bool is_dot_or_dot_dot(const char *name)
{
	return name[0] == '.' && (!name[1] || (name[1] == '.' && !name[2]));
}

/* Take one entry of the innermost folder, or more of its entries, or leave it. */
static enum status step(struct walk *w)
{
	unsigned long index = (w->depth - 1) % LEVELS;
	struct level *level = &w->levels[index];
	char *dirents = w->user->levels[index].dirents;
	enum status status = SKIP;

	w->entry = (struct entry){ .folder = level->fd };
	if (level->next >= level->end) {
		status = refill(w, level, dirents);
	} else {
		const struct dirent64 *dirent =
			(struct dirent64 *)&level->dirents[level->next & (DIRENTS_SIZE - 8)];

		w->entry.name = dirents + level->next + NAME_OFFSET;
		w->entry.size = dirent->d_reclen;
		w->entry.type = dirent->d_type;
		level->resume = dirent->d_off;
		if (!is_dot_or_dot_dot(dirent->d_name))
			status = visit(w);
	}

	if (status == RECORD)
		status = write_record(w);
	if (status > RECORD)
		return status;
	level->next += w->entry.size;

	if (w->entry.kind == LEAVE) {
		if ((w->flags & (DEFER | DEFER_CLOSE)) == DEFER || w->depth - w->closed == 1)
			return LEFT;
		if (w->flags & DEFER)
			w->unclosed++;
		else
			close(w->entry.folder);
		w->depth--;
	}
	return w->records_size < RECORDS_SIZE ? SKIP : AGAIN;
}

long limen_walk(struct walk *user)
{
	struct walk *w = map(user, sizeof(*w));
	enum status status = AGAIN;

	if (!w)
		return UNMAPPED;
	w->user = user;
	limen_repeat(w->max_steps) {
		enum status result = step(w);

		if (result != SKIP) {
			status = result;
			break;
		}
	}
	unmap(w);
	return status;
}
