/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Memory shared with the kernel, behind verified BPF. Link with -llimen.
 *
 * Each function that can fail returns a negative errno:
 *
 *   EPERM         no CAP_BPF                    ENOEXEC     the verifier refuses the program
 *   ENOSYS        the kernel cannot bless       EOPNOTSUPP  the VM lacks something it uses
 *   EKEYREJECTED  the library has changed       EBADMSG     a damaged signature, model or ring
 *   ENOKEY        its key is not trusted        ECHILD      the object is the parent's
 *   EINVAL        an argument is out of range   EFAULT      an argument is NULL
 *   EACCES        a model's file forbids it     EBADF       the model is open only for reading
 *
 * Threads may share any object, but only one at a time may push to a ring. No function is for
 * signal handlers. A structure that starts with its size only ever grows at the end, and zero
 * is each field's default.
 *
 * Generated from crates/capi: LIMEN_BLESS=1 cargo test --release -p limen-capi
 */

#ifndef LIMEN_SBPF_H
#define LIMEN_SBPF_H

#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/statfs.h>
#include <sys/types.h>
#include <sys/uio.h>

/**
 * A hashed perceptron. Kernel programs include <limen/sbpf/predictor.h>.
 */
struct limen_predictor;

/**
 * Memory shared with the kernel. It belongs to the objects that use it.
 */
struct limen_region;

/**
 * The producer of a ring. Consumers include <limen/sbpf/ring.h>.
 */
struct limen_ring;

/**
 * A verified program, on its region.
 */
struct limen_sbpf;

/**
 * Slots for the arguments and results of system calls.
 */
struct limen_slots;

/**
 * How to make an object. NULL stands for all defaults.
 */
struct limen_sbpf_options {
  /**
   * The size of this structure.
   */
  size_t size;
  /**
   * The path of liblimen_sbpf_vm.so, for the kernel to bless; its signature is in PATH.sig.
   * NULL takes the VM that is linked in.
   */
  const char *library;
  /**
   * Gets the cause of a failure in words, such as the verifier's.
   */
  char *message;
  /**
   * The size of `message`.
   */
  size_t message_size;
};

/**
 * A program in an object file.
 */
struct limen_sbpf_code {
  /**
   * The size of this structure.
   */
  size_t size;
  /**
   * The contents of the file that clang wrote.
   */
  const void *object;
  /**
   * The size of `object`.
   */
  size_t object_size;
  /**
   * The name of its function `uint64_t f(void *region, void *io)`.
   */
  const char *entry;
  /**
   * How many bytes of `io` it may touch.
   */
  size_t io_size;
};

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Makes a region of `size` zero bytes, with its first program. With `options->library`, the
 * kernel checks the capability, the library and the program, and then the library is loaded.
 */
int limen_sbpf_open(const struct limen_sbpf_options *options,
                    size_t size,
                    const struct limen_sbpf_code *code,
                    struct limen_sbpf **program);

/**
 * Verifies another program against `region`, for the VM that the region already has.
 */
int limen_sbpf_load(const struct limen_sbpf_options *options,
                    const struct limen_region *region,
                    const struct limen_sbpf_code *code,
                    struct limen_sbpf **program);

/**
 * Runs the program in the VM. `io_size` must be at least what it was loaded with. `result`
 * may be NULL.
 */
int limen_sbpf_run(const struct limen_sbpf *program, void *io, size_t io_size, uint64_t *result);

/**
 * The same in the kernel, with one system call.
 */
int limen_sbpf_run_in_kernel(const struct limen_sbpf *program,
                             void *io,
                             size_t io_size,
                             uint64_t *result);

/**
 * Returns the program's region, for as long as the program is open.
 */
const struct limen_region *limen_sbpf_region(const struct limen_sbpf *program);

/**
 * Frees a program. A region ends with the last object that uses it.
 */
void limen_sbpf_close(struct limen_sbpf *program);

/**
 * Returns the descriptor of the region's array map, for other BPF programs. Do not close it.
 */
int limen_region_map_fd(const struct limen_region *region);

/**
 * Makes a ring of `capacity` bytes, a power of two from 64 to 4 MiB. A record takes four bytes
 * more than its length, rounded up to a multiple of four.
 */
int limen_ring_open(const struct limen_sbpf_options *options,
                    size_t capacity,
                    struct limen_ring **ring);

/**
 * Pushes all of `count` records or none. -EAGAIN says that the ring is too full now, and
 * -EMSGSIZE that it is too small.
 */
int limen_ring_push(struct limen_ring *ring, const struct iovec *records, size_t count);

/**
 * Returns the ring's region, to load a consumer against.
 */
const struct limen_region *limen_ring_region(const struct limen_ring *ring);

/**
 * Frees the producer.
 */
void limen_ring_close(struct limen_ring *ring);

/**
 * Makes slots for `threads` threads at a time. This needs `options->library`.
 */
int limen_slots_open(const struct limen_sbpf_options *options,
                     size_t threads,
                     struct limen_slots **slots);

/**
 * statfs(2) through the calling thread's slots, which it keeps until it ends. -EUSERS says
 * that other threads have them all.
 */
int limen_slots_statfs(const struct limen_slots *slots, const char *file, struct statfs *result);

/**
 * Returns the region of the slots. A program that is loaded against it sees one thread's two.
 */
const struct limen_region *limen_slots_region(const struct limen_slots *slots);

/**
 * Frees the slots.
 */
void limen_slots_close(struct limen_slots *slots);

/**
 * Makes a model that knows nothing.
 */
int limen_predictor_open(const struct limen_sbpf_options *options, struct limen_predictor **model);

/**
 * Opens the model that has this name, as far as its file's permissions allow, with no capability.
 * A name with a slash is a path on a BPF file system, and any other is in /run/limen/models.
 *
 * `flags` is O_RDONLY or O_RDWR. With O_RDWR | O_CREAT, a missing model is made and published with
 * `mode`, which takes CAP_BPF; with O_EXCL too, it must be missing. `options->library` must be NULL.
 */
int limen_predictor_open_named(const struct limen_sbpf_options *options,
                               const char *name,
                               int flags,
                               mode_t mode,
                               struct limen_predictor **model);

/**
 * Gives the model a name, with exactly the permissions `mode`. It then lasts until it is unlinked
 * or the machine stops. -EEXIST says that the name is taken.
 */
int limen_predictor_publish(const struct limen_predictor *model, const char *name, mode_t mode);

/**
 * Removes a model's name. Those who have the model open keep it.
 */
int limen_predictor_unlink(const char *name);

/**
 * Scores 1 to 16 features: yes from 0 up, and the further from 0, the surer.
 */
int limen_predictor_predict(const struct limen_predictor *model,
                            const uint64_t *features,
                            size_t count,
                            int64_t *score);

/**
 * Learns that the right answer was `yes`. Returns 1, or 0 if it was sure of that already.
 */
int limen_predictor_update(const struct limen_predictor *model,
                           const uint64_t *features,
                           size_t count,
                           bool yes);

/**
 * Forgets what was learned about these features.
 */
int limen_predictor_reset(const struct limen_predictor *model,
                          const uint64_t *features,
                          size_t count);

/**
 * Forgets everything.
 */
int limen_predictor_reset_all(const struct limen_predictor *model);

/**
 * Writes the model to `file`. An old one stays until the new one is whole.
 */
int limen_predictor_save(const struct limen_predictor *model, const char *file);

/**
 * Replaces the model with a saved one. After an error it is unchanged.
 */
int limen_predictor_load(const struct limen_predictor *model, const char *file);

/**
 * Returns the model's region, to load kernel programs against.
 */
const struct limen_region *limen_predictor_region(const struct limen_predictor *model);

/**
 * Closes the model. Unless it has a name, it ends with its last user.
 */
void limen_predictor_close(struct limen_predictor *model);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* LIMEN_SBPF_H */
