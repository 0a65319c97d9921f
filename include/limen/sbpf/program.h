/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * For SBPF programs. Compile one with
 *
 *	clang --target=bpf -mcpu=v3 -O2 -ffreestanding -c
 *
 * Its entry is a function uint64_t f(void *region, void *io). The verifier holds
 * it to the bounds of both. In a region of slots, the first argument is the
 * running thread's struct sbpf_slots.
 */
#ifndef LIMEN_SBPF_PROGRAM_H
#define LIMEN_SBPF_PROGRAM_H

#include <stdint.h>

#define SBPF_INLINE static inline __attribute__((always_inline))

/* Others change the region at any time: fetch a value once, check it, then use it. */
#define SBPF_READ_ONCE(x) (*(const volatile __typeof__(x) *)&(x))
#define SBPF_WRITE_ONCE(x, value) (*(volatile __typeof__(x) *)&(x) = (value))

/* BPF runs in x86's memory order on both sides, so only the compiler needs a barrier. */
#define sbpf_barrier() __asm__ volatile("" ::: "memory")

/* Makes the compiler check and use one and the same register, as the verifier needs. */
#define sbpf_opaque(x) __asm__ volatile("" : "+r"(x))

#define SBPF_EBUSY 16
#define SBPF_EAGAIN 11
#define SBPF_EBADMSG 74
#define SBPF_EMSGSIZE 90

#define SBPF_SLOT_SIZE 4096

struct sbpf_slots {
	uint8_t args[SBPF_SLOT_SIZE];
	uint8_t ret[SBPF_SLOT_SIZE];
};

/* The sizes of the two arguments. The loader fills them in, so the verifier knows them. */
SBPF_INLINE uint64_t sbpf_region_size(void)
{
	uint64_t size;

	__asm__("%0 = __sbpf_region_size ll" : "=r"(size));
	return size;
}

SBPF_INLINE uint64_t sbpf_io_size(void)
{
	uint64_t size;

	__asm__("%0 = __sbpf_io_size ll" : "=r"(size));
	return size;
}

/*
 * The calling library. A view is a piece of the region or of io, under 16 MiB, whose
 * offsets are checked as the program runs. Each function returns 0, -E2BIG for a
 * range outside the view, or -EINVAL for a view that could not be made.
 */
struct sbpf_view {
	uint64_t opaque[2];
};

struct sbpf_iovec {
	void *base;
	uint64_t len;
};

SBPF_INLINE long sbpf_view(struct sbpf_view *view, void *base, uint64_t size)
{
	return ((long (*)(void *, uint64_t, uint64_t, void *))197)(base, size, 0, view);
}

SBPF_INLINE long sbpf_read(struct sbpf_view *view, uint64_t offset, void *to, uint64_t len)
{
	return ((long (*)(void *, uint64_t, void *, uint64_t, uint64_t))201)(to, len, view,
									     offset, 0);
}

SBPF_INLINE long sbpf_write(struct sbpf_view *view, uint64_t offset, const void *from,
			    uint64_t len)
{
	return ((long (*)(void *, uint64_t, const void *, uint64_t, uint64_t))202)(view, offset,
										   from, len, 0);
}

/* The vector forms work on consecutive bytes of the view, and stop at the first failure. */
SBPF_INLINE long sbpf_readv(struct sbpf_view *view, uint64_t offset,
			    const struct sbpf_iovec *iov, const int count)
{
	long err = 0;

	for (int i = 0; i < count && !err; offset += iov[i++].len)
		err = sbpf_read(view, offset, iov[i].base, iov[i].len);
	return err;
}

SBPF_INLINE long sbpf_writev(struct sbpf_view *view, uint64_t offset,
			     const struct sbpf_iovec *iov, const int count)
{
	long err = 0;

	for (int i = 0; i < count && !err; offset += iov[i++].len)
		err = sbpf_write(view, offset, iov[i].base, iov[i].len);
	return err;
}

#endif /* LIMEN_SBPF_PROGRAM_H */
