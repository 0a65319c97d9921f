/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Vector calls and the tree walker. Link with -llimen.
 *
 * Errors are negative errno values, and errno itself means nothing afterwards. A
 * function's result says whether the work was done at all; each file has its own.
 * A batch is for one thread at a time. A structure that comes with its size only
 * ever grows at the end, and zero is each field's default.
 *
 * Generated from crates/capi: LIMEN_BLESS=1 cargo test --release -p limen-capi
 */

#ifndef LIMEN_BATCH_H
#define LIMEN_BATCH_H

#include <limen/anycall.h>
#include <sys/stat.h>
#include <sys/types.h>
#include <sys/uio.h>

/**
 * Give every entry its `lstat()`, and not only folders.
 */
#define LIMEN_WALK_STAT 1

/**
 * Enter no folder on another file system than the root's.
 */
#define LIMEN_WALK_ONE_FILE_SYSTEM 2

/**
 * A folder, before its entries.
 */
#define LIMEN_EVENT_ENTER 1

/**
 * A folder, after its entries.
 */
#define LIMEN_EVENT_LEAVE 2

/**
 * Anything but a folder, or a folder beyond the walk's depth or file system.
 */
#define LIMEN_EVENT_OTHER 3

/**
 * A failure to stat, open, list or read. The walk goes on.
 */
#define LIMEN_EVENT_FAILED 4

/**
 * A visitor's answer: go on.
 */
#define LIMEN_CONTINUE 0

/**
 * To `LIMEN_EVENT_ENTER`: skip to that folder's `LIMEN_EVENT_LEAVE`.
 */
#define LIMEN_PRUNE 1

/**
 * End the walk. Any other answer does too.
 */
#define LIMEN_STOP 2

/**
 * Makes vector calls. Keep one for many: it learns which engine is faster.
 */
struct limen_batch;

/**
 * What some work has cost.
 */
struct limen_stats {
  /**
   * The system calls that the work asked for.
   */
  uint64_t syscalls;
  /**
   * The entries into the kernel that they took.
   */
  uint64_t crossings;
  /**
   * The `enum limen_engine` that made most of them.
   */
  uint64_t engine;
};

/**
 * How to walk.
 */
struct limen_walk_options {
  /**
   * Of this structure.
   */
  size_t size;
  /**
   * An `enum limen_engine`.
   */
  int engine;
  /**
   * `LIMEN_WALK_*`.
   */
  uint32_t flags;
  /**
   * Report nothing deeper than this, unless it is 0. The root is at depth 0.
   */
  size_t max_depth;
  /**
   * Keep at most this many files open: 2 to 32, or 0 for 32.
   */
  size_t max_open;
  /**
   * Unless NULL, `LIMEN_EVENT_OTHER` comes only for regular files with these bytes.
   */
  const void *magic;
  /**
   * 1 to 4096.
   */
  size_t magic_size;
  /**
   * Where in a file the bytes are.
   */
  uint64_t magic_offset;
};

/**
 * One step of a walk. Its pointers are good until the visitor returns.
 */
struct limen_event {
  /**
   * The root as given and the names below it. It can be longer than `PATH_MAX`.
   */
  const char *path;
  /**
   * NULL where there is none.
   */
  const struct stat *stat;
  /**
   * 0 for the root.
   */
  size_t depth;
  /**
   * `LIMEN_EVENT_*`.
   */
  uint32_t kind;
  /**
   * `DT_*`.
   */
  uint32_t file_type;
  /**
   * For `LIMEN_EVENT_FAILED`, the negative errno.
   */
  int64_t error;
};

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Returns the routines behind this library from index 0 on, and then NULL. Load them
 * before dropping privileges, or adopt their descriptors.
 */
const struct limen_routine *limen_built_in_routine(size_t index);

/**
 * Makes a batch on an `enum limen_engine`. `LIMEN_ENGINE_AUTO` is always to be had.
 *
 * # Safety
 *
 * `batch` must be room for a pointer.
 */
int limen_batch_new(int engine, struct limen_batch **batch);

/**
 * Frees a batch, or does nothing for NULL.
 *
 * # Safety
 *
 * The batch must not be used again.
 */
void limen_batch_free(struct limen_batch *batch);

/**
 * Gets the cost of the batch's calls so far.
 *
 * # Safety
 *
 * `stats` must have `stats_size` bytes.
 */
void limen_batch_stats(const struct limen_batch *batch,
                       struct limen_stats *stats,
                       size_t stats_size);

/**
 * `openat()` for each path. Each result is a descriptor or an error.
 *
 * # Safety
 *
 * The arrays must have `count` items.
 */
int limen_open_many(struct limen_batch *batch,
                    int dirfd,
                    const char *const *paths,
                    size_t count,
                    int flags,
                    unsigned int mode,
                    int *results);

/**
 * `close()` for each descriptor. Each result is 0 or an error.
 *
 * # Safety
 *
 * The arrays must have `count` items. They may be the same.
 */
int limen_close_many(struct limen_batch *batch, const int *fds, size_t count, int *results);

/**
 * `fstatat()` for each path. Each result is 0, with its `stats` filled in, or an error.
 *
 * # Safety
 *
 * The arrays must have `count` items.
 */
int limen_stat_many(struct limen_batch *batch,
                    int dirfd,
                    const char *const *paths,
                    size_t count,
                    int flags,
                    struct stat *stats,
                    int *results);

/**
 * Opens each path with `O_RDONLY | O_NONBLOCK | flags`, makes one `pread()` at `offset`
 * into its buffer, and closes it. Each result is a number of bytes or an error.
 *
 * # Safety
 *
 * The arrays must have `count` items, and the buffers must not overlap.
 */
int limen_read_many(struct limen_batch *batch,
                    int dirfd,
                    const char *const *paths,
                    size_t count,
                    int flags,
                    uint64_t offset,
                    const struct iovec *buffers,
                    ssize_t *results);

/**
 * Walks the tree at `root` depth first, following no symbolic link, and calls `visit` with
 * each event and with `data`. `options` and `stats` may be NULL.
 *
 * # Safety
 *
 * `stats` must have `stats_size` bytes. `visit` must return, and neither jump nor throw.
 */
int limen_walk_tree(const char *root,
                    const struct limen_walk_options *options,
                    int (*visit)(const struct limen_event *event, void *data),
                    void *data,
                    struct limen_stats *stats,
                    size_t stats_size);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* LIMEN_BATCH_H */
