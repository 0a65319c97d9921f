// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Routines that do not load. Each says what its message must hold, and whether that
 * comes from the verifier, from `limen cc` about that line, or about the whole file.
 * The first six are Figure 3 of the AnyCall paper.
 */
#include <limen/routine.h>

#if !defined(CASE_no_licence) && !defined(CASE_wrong_licence)
LIMEN_LICENSE("Dual MIT/GPL");
#endif

#ifdef CASE_unchecked
long ROUTINE(int *user, long n)
{
	int *p = map(user, sizeof(int));

	*p = 4;					// => verifier: for NULL
	unmap(p);
	return 0;
}
#endif

#ifdef CASE_out_of_bounds
long ROUTINE(int *user, long n)
{
	int *p = map(user, sizeof(int));

	if (!p)
		return -1;
	*(long *)p = 4;				// => verifier: stays inside the object
	unmap(p);
	return 0;
}
#endif

#ifdef CASE_never_unmapped
long ROUTINE(int *user, long n)
{
	int *p = map(user, sizeof(int));	// => verifier: on every path

	if (!p || *p)
		return -1;
	unmap(p);
	return 0;
}
#endif

#ifdef CASE_used_after_unmap
long ROUTINE(int *user, long n)
{
	int *p = map(user, sizeof(int));

	if (!p)
		return -1;
	unmap(p);
	*p = 4;					// => verifier: after its unmap()
	return 0;
}
#endif

#ifdef CASE_variable_size
long ROUTINE(int *user, long n)
{
	int *p = map(user, n);			// => verifier: compile-time constant

	if (p)
		unmap(p);
	return 0;
}
#endif

#ifdef CASE_dereferenced
long ROUTINE(int *user, long n)
{
	return *user;				// => verifier: through map()
}
#endif

#ifdef CASE_unmapped_twice
long ROUTINE(int *user, long n)
{
	int *p = map(user, sizeof(int));

	if (!p)
		return -1;
	unmap(p);
	unmap(p);				// => verifier: only once
	return 0;
}
#endif

#ifdef CASE_unmapped_inside
long ROUTINE(int *user, long n)
{
	int *p = map(user, sizeof(int));

	if (!p)
		return -1;
	unmap((char *)p + 1);			// => verifier: unchanged
	return 0;
}
#endif

#ifdef CASE_read_only
long ROUTINE(int *user, long n)
{
	int *p = (int *)map_readonly(user, sizeof(int));

	if (!p)
		return -1;
	*p = 4;					// => verifier: instead of map_readonly()
	unmap(p);
	return 0;
}
#endif

#ifdef CASE_mapped_argument
long ROUTINE(int *user, long n)
{
	int *p = map(user, sizeof(int));

	if (!p)
		return -1;
	n = read(0, p, sizeof(int));		// => verifier: the address that was mapped
	unmap(p);
	return n;
}
#endif

#ifdef CASE_local_by_number
long ROUTINE(int *user, long n)
{
	struct flock lock = { F_RDLCK };

	return fcntl(n, F_GETLK, &lock);	// => verifier: fcntl()
}
#endif

#ifdef CASE_local_in_iovec
long ROUTINE(int *user, long n)
{
	char byte;
	struct iovec iov = { &byte, 1 };

	return readv(n, &iov, 1);		// => verifier: pointers to local
}
#endif

#ifdef CASE_unchecked_index
long ROUTINE(int *user, long n)
{
	int *p = map(user, sizeof(int));

	if (!p)
		return -1;
	n = p[n];				// => verifier: compare the index
	unmap(p);
	return n;
}
#endif

#ifdef CASE_stored_pointer
long ROUTINE(int *user, long n)
{
	void **p = map(user, sizeof(*p));

	if (!p)
		return -1;
	*p = &n;				// => verifier: kernel address
	unmap(p);
	return 0;
}
#endif

#ifdef CASE_endless_loop
long ROUTINE(int *user, long n)
{
	while (getpid())			// => verifier: limen_for()
		;
	return 0;
}
#endif

#ifdef CASE_unbounded_loop
long ROUTINE(int *user, long n)
{
	for (long i = 0; i < n; i++, getpid())	// => verifier: limen_for()
		;
	return 0;
}
#endif

#ifdef CASE_local_index
long ROUTINE(int *user, long n)
{
	char bytes[16];

	copy_from_user(bytes, sizeof(bytes), user);
	return bytes[n & 1023];			// => verifier: within the array
}
#endif

#ifdef CASE_size_past_the_stack
long ROUTINE(int *user, long n)
{
	char bytes[16] = "text";

	return copy_to_user(user, n & 1023, bytes);	// => verifier: stays inside the object
}
#endif

#ifdef CASE_size_past_a_local
long ROUTINE(int *user, long n)
{
	limen_repeat(n) {
		char bytes[16] = "text";

		copy_to_user(user, getpid() & 31, bytes);	// => verifier: stays inside the object
	}
	return 0;
}
#endif

#ifdef CASE_index_past_a_local
long ROUTINE(int *user, long n)
{
	char bytes[16];
	long sum = 0;

	copy_from_user(bytes, sizeof(bytes), user);
	for (long i = 0; i < n && i < 1000; i++)
		sum += bytes[i];		// => verifier: stays inside the object
	return sum;
}
#endif

#ifdef CASE_huge_scratch
LIMEN_SCRATCH(1L << 30);			// => line: 64 MiB

long ROUTINE(int *user, long n)
{
	return read(0, limen_scratch(), n);
}
#endif

#ifdef CASE_deep_stack
static __attribute__((noinline)) long inner(int *user)
{
	char bytes[300];

	copy_from_user(bytes, sizeof(bytes), user);
	return bytes[0];
}

long ROUTINE(int *user, long n)
{
	char bytes[300];			// => verifier: 512 bytes

	copy_from_user(bytes, sizeof(bytes), user);
	return inner(user) + bytes[0];
}
#endif

#ifdef CASE_recursion
static long fibonacci(long n)
{
	return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);	// => line: recursion
}

long ROUTINE(int *user, long n)
{
	return fibonacci(n);
}
#endif

#ifdef CASE_mutual_recursion
static __attribute__((noinline)) long odd(long n);

static __attribute__((noinline)) long even(long n)
{
	return n ? odd(n - 1) * getpid() : 1;	// => line: recursion
}

static long odd(long n)
{
	return n ? even(n - 1) * getpid() : 0;
}

long ROUTINE(int *user, long n)
{
	return even(n);
}
#endif

#ifdef CASE_atomic
long ROUTINE(int *user, long n)
{
	int *p = map(user, sizeof(int));

	if (!p)
		return -1;
	__sync_fetch_and_add(p, 1);		// => verifier: plain loads
	unmap(p);
	return 0;
}
#endif

#ifdef CASE_large_local
long ROUTINE(int *user, long n)
{
	char bytes[4096];

	return read(0, bytes, sizeof(bytes));	// => file: 512 bytes
}
#endif

#ifdef CASE_global
static long total;

long ROUTINE(int *user, long n)
{
	return total += n;			// => line: `total` is writable
}
#endif

#ifdef CASE_outside
extern long outside;

long ROUTINE(int *user, long n)
{
	return outside;				// => line: pass its address
}
#endif

#ifdef CASE_table_of_pointers
static const char *const names[] = { "a", "b" };

long ROUTINE(int *user, long n)
{
	return names[n & 1][0];			// => line: array of arrays
}
#endif

#ifdef CASE_printf
long ROUTINE(int *user, long n)
{
	return printf("%ld", n);		// => line: cannot call printf()
}
#endif

#ifdef CASE_variable_memcpy
long ROUTINE(int *user, long n)
{
	char bytes[64];

	memcpy(bytes, user, n);			// => line: copy_from_user()
	return write(1, bytes, 64);
}
#endif

#ifdef CASE_wrong_argument
long ROUTINE(int *user, long n)
{
	return fstat(user, n);			// => line: incompatible
}
#endif

#ifdef CASE_six_arguments
long ROUTINE(long a, long b, long c, long d, long e, long f)
{
	return f;				// => file: the limit is 5
}
#endif

#ifdef CASE_two_functions
long helper(void)
{
	return 1;
}

long ROUTINE(int *user, long n)
{
	return helper();			// => file: static: helper, case_two
}
#endif

#ifdef CASE_no_licence
long ROUTINE(int *user, long n)
{
	return 0;				// => file: Add LIMEN_LICENSE
}
#endif

#ifdef CASE_wrong_licence
LIMEN_LICENSE("MIT");

long ROUTINE(int *user, long n)
{
	return 0;				// => file: Dual MIT/GPL
}
#endif
