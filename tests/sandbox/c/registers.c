// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * A system call changes rax, rcx and r11 and nothing else, and a switch or a signal
 * changes nothing. Each site runs often, so it is seen before and after it is rewritten.
 */
#include <fenv.h>
#include <sched.h>

#include "case.h"

#define ROUNDS 200
/* CF, PF, AF, ZF, SF, DF and OF. */
#define FLAGS 0xcd5

/* The assembly below knows these offsets. */
struct state {
	long rax, rdi, rsi, rdx, r10, r8, r9, rbx, rbp, r12, r13, r14, r15;
	long flags;		/* 104 */
	char red_zone[128];	/* 112 */
	char vectors[16][32];	/* 240 */
	long mxcsr;		/* 752 */
	long x87;		/* 760 */
};

int has_avx;

/* Each loads the state, does one thing, and stores the state. */
void around_call(struct state *state);
void around_getppid(struct state *state);
void around_spin(struct state *state);

asm(".macro each_register op\n"
"	.set offset, 0\n"
"	.irp r, rax, rdi, rsi, rdx, r10, r8, r9, rbx, rbp, r12, r13, r14, r15\n"
"	\\op \\r\n"
"	.set offset, offset + 8\n"
"	.endr\n"
".endm\n"
".macro load r; mov offset(%rcx), %\\r; .endm\n"
".macro store r; mov %\\r, offset(%rcx); .endm\n"
".macro enter_state name\n"
"	.globl \\name\n"
"\\name:\n"
"	.irp r, rbx, rbp, r12, r13, r14, r15, rdi; push %\\r; .endr\n"
"	mov %rdi, %rcx\n"
"	.irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
"	movdqu 240+32*\\n(%rcx), %xmm\\n\n"
"	.endr\n"
"	cmpl $0, has_avx(%rip); je 1f\n"
"	.irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
"	vmovdqu 240+32*\\n(%rcx), %ymm\\n\n"
"	.endr\n"
"1:	ldmxcsr 752(%rcx); fildq 760(%rcx)\n"
"	push 104(%rcx); popf\n"
"	.irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
"	mov 112+8*\\n(%rcx), %rax; mov %rax, -128+8*\\n(%rsp)\n"
"	.endr\n"
"	each_register load\n"
".endm\n"
".macro leave_state\n"
"	mov (%rsp), %rcx\n"
"	each_register store\n"
"	.irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
"	mov -128+8*\\n(%rsp), %rax; mov %rax, 112+8*\\n(%rcx)\n"
"	movdqu %xmm\\n, 240+32*\\n(%rcx)\n"
"	.endr\n"
"	pushf; pop 104(%rcx); cld\n"
"	stmxcsr 752(%rcx); fistpq 760(%rcx)\n"
"	cmpl $0, has_avx(%rip); je 1f\n"
"	.irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
"	vmovdqu %ymm\\n, 240+32*\\n(%rcx)\n"
"	.endr\n"
"	vzeroupper\n"
"1:	.irp r, rdi, r15, r14, r13, r12, rbp, rbx; pop %\\r; .endr\n"
"	ret\n"
".endm\n"
".text\n"
"enter_state around_call; syscall; leave_state\n"
"enter_state around_getppid; mov $110, %eax; syscall; leave_state\n"
"enter_state around_spin; mov %rax, %rcx; 2: loop 2b; leave_state\n");

/* Fills all but the call and its first two arguments at random, and returns rax. */
static long survives(void (*around)(struct state *), uint64_t *seed, long rax, long rdi, long rsi)
{
	struct state before, after;

	for (size_t i = 0; i < sizeof(before); i++)
		((char *)&before)[i] = draw(seed, 256);
	before.rax = rax;
	before.rdi = rdi;
	before.rsi = rsi;
	before.flags &= FLAGS;
	/* Any rounding mode and sticky flags, with the exceptions masked. */
	before.mxcsr = (before.mxcsr & 0x603f) | 0x1f80;
	after = before;
	around(&after);
	after.flags &= FLAGS;
	before.rax = after.rax;
	for (size_t offset = 0; offset < sizeof(before); offset += 8) {
		if (!memcmp((char *)&before + offset, (char *)&after + offset, 8))
			continue;
		fprintf(stderr, "with rax %ld, the state changed at offset %zu\n", rax, offset);
		exit(1);
	}
	return after.rax;
}

static void __attribute__((constructor)) find_avx(void)
{
	__builtin_cpu_init();
	has_avx = __builtin_cpu_supports("avx");
}

static void *make_calls(void *first_seed)
{
	uint64_t seed = (uint64_t)first_seed;
	struct timespec moment = { 0, 1000 };
	struct stat st;

	for (int i = 0; i < ROUNDS; i++) {
		EQ(survives(around_getppid, &seed, 0, 0, 0), getppid());
		EQ(survives(around_call, &seed, SYS_fstat, 1, (long)&st), 0);
		EQ(survives(around_call, &seed, SYS_fstat, 1, (long)bad), -EFAULT);
		if (i % 8)
			continue;
		EQ(survives(around_call, &seed, SYS_sched_yield, 0, 0), 0);
		EQ(survives(around_call, &seed, SYS_nanosleep, (long)&moment, 0), 0);
	}
	return NULL;
}

static void *spin(void *first_seed)
{
	uint64_t seed = (uint64_t)first_seed;

	for (int i = 0; i < 3; i++)
		survives(around_spin, &seed, 10000000, 0, 0);
	return NULL;
}

static void on_three_threads(void *(*run)(void *))
{
	pthread_t first = spawn(run, 1), second = spawn(run, 2);

	run(NULL);
	join(first);
	join(second);
}

CASE(across_calls)
{
	make_calls(NULL);
}

CASE(across_switches)
{
	on_three_threads(make_calls);
}

CASE(across_preemption)
{
	on_three_threads(spin);
}

/* Checks the state that a handler starts with, and then changes all of it. */
static void scramble(int signal)
{
	uint64_t seed = caught[signal]++;

	EQ(__builtin_ia32_stmxcsr(), 0x1f80);
	EQ(__builtin_ia32_readeflags_u64() & 0x400, 0);
	EQ((long)__builtin_frame_address(0) % 16, 0);
	survives(around_getppid, &seed, 0, 0, 0);
}

CASE(across_signals_in_calls)
{
	uint64_t seed = 1;

	handle(SIGUSR1, scramble, 0);
	handle(SIGALRM, scramble, 0);
	for (int i = 0; i < ROUNDS; i++)
		EQ(survives(around_call, &seed, SYS_kill, getpid(), SIGUSR1), 0);
	EQ(caught[SIGUSR1], ROUNDS);
	tick(500);
	for (int i = 0; i < 20; i++)
		EQ(survives(around_call, &seed, SYS_pause, 0, 0), -EINTR);
}

CASE(across_signals_anywhere)
{
	uint64_t seed = 1;

	handle(SIGALRM, scramble, 0);
	tick(200);
	while (caught[SIGALRM] < 10)
		survives(around_spin, &seed, 100000, 0, 0);
	while (caught[SIGALRM] < 50)
		EQ(survives(around_getppid, &seed, 0, 0, 0), getppid());
}

static void *rounding_mode(void *unused)
{
	return (void *)(long)fegetround();
}

CASE(threads_inherit_the_rounding_mode)
{
	fesetround(FE_UPWARD);
	EQ(join(spawn(rounding_mode, 0)), FE_UPWARD);
}

/* Each calls getppid and returns its result, or returns its argument if that is not 0. */
long target_after(long skip), target_at(long skip), target_inside(long skip), relative(long skip),
	branch_after(long skip), back_to_back(long skip), then_call(long skip),
	across_pages(long skip), no_stack(long skip);

asm(".data\n"
"number: .long 110\n"
"result: .quad 0\n"
".text\n"
"target_after:\n"
"	mov %rdi, %rax; test %rdi, %rdi; jnz 1f\n"
"	mov $110, %al; syscall\n"
"1:	nop; nop; nop; ret\n"
"target_at:\n"
"	mov $39, %eax; test %rdi, %rdi; jnz 1f\n"
"	mov $110, %eax\n"
"1:	syscall; test %rdi, %rdi; cmovnz %rdi, %rax; ret\n"
"target_inside:\n"
"	lea 1f(%rip), %rdx; mov %rdi, %rax; test %rdi, %rdi; jz 2f; jmp *%rdx\n"
"2:	mov $110, %al; syscall; nop\n"
"1:	nop; nop; ret\n"
"relative:\n"
"	mov number(%rip), %eax; syscall; mov %rax, result(%rip)\n"
"	mov %rdi, %rax; test %rdi, %rdi; cmovz result(%rip), %rax; ret\n"
"branch_after:\n"
"	push $110; pop %rax; test %rdi, %rdi; syscall; jz 1f; mov %rdi, %rax\n"
"1:	ret\n"
"back_to_back:\n"
"	mov %rdi, %r8; mov $24, %eax; mov $-1, %edi; syscall; syscall\n"
"	lea 119(%rax), %eax; syscall; test %r8, %r8; cmovnz %r8, %rax; ret\n"
"then_call:\n"
"	push $110; pop %rax; syscall; call 1f; ret\n"
"1:	test %rdi, %rdi; cmovnz %rdi, %rax; ret\n"
"no_stack:\n"
"	mov %rsp, %rdx; xor %esp, %esp; mov $110, %eax; syscall; mov %rdx, %rsp\n"
"	test %rdi, %rdi; cmovnz %rdi, %rax; ret\n"
".balign 4096; .skip 4090\n"
"across_pages:\n"
"	mov $110, %eax; syscall; test %rdi, %rdi; cmovnz %rdi, %rax; ret\n");

static void *use_site(void *code)
{
	long (*site)(long skip) = code;
	long parent = getppid();

	for (int i = 0; i < ROUNDS; i++)
		EQ(site(0), parent);
	for (int i = 0; i < ROUNDS; i++)
		EQ(site(i % 2 ? -i : 0), i % 2 ? -i : parent);
	return NULL;
}

#define SITE_CASE(site)			\
	CASE(site_##site)		\
	{				\
		use_site(site);		\
	}

SITE_CASE(target_after)
SITE_CASE(target_at)
SITE_CASE(target_inside)
SITE_CASE(relative)
SITE_CASE(branch_after)
SITE_CASE(back_to_back)
SITE_CASE(then_call)
SITE_CASE(no_stack)
SITE_CASE(across_pages)

static void *use_sites(void *unused)
{
	use_site(across_pages);
	use_site(target_after);
	use_site(target_at);
	return use_site(branch_after);
}

CASE(sites_rewritten_under_other_threads)
{
	on_three_threads(use_sites);
}

CASE(generated_code_is_replaced)
{
	const long numbers[] = { SYS_getppid, SYS_getpid, SYS_getuid };
	char *end = (char *)map_pages(2) + PAGE, *page = end - PAGE;
	long (*function)(void);

	OK(munmap(end, PAGE));
	for (int i = 0; i < 3; i++) {
		/* mov $number, %eax; syscall; ret */
		unsigned char code[] = { 0xb8, numbers[i], 0, 0, 0, 0x0f, 0x05, 0xc3 };

		function = memcpy(end - sizeof(code), code, sizeof(code));
		OK(mprotect(page, PAGE, PROT_READ | PROT_EXEC));
		for (int round = 0; round < ROUNDS; round++)
			EQ(function(), syscall(numbers[i]));
		OK(mprotect(page, PAGE, PROT_READ | PROT_WRITE));
	}
}

CASE(code_in_a_shared_file_stays_as_it_is)
{
	/* push $110; pop %rax; syscall; nop; nop; nop; ret */
	const char *code = "\x6a\x6e\x58\x0f\x05\x90\x90\x90\xc3";
	int all = PROT_READ | PROT_WRITE | PROT_EXEC, fd = create("f", code);
	long (*function)(void);

	function = (void *)OK(mmap(NULL, PAGE, all, MAP_SHARED, fd, 0));
	for (int round = 0; round < ROUNDS; round++)
		EQ(function(), getppid());
	HOLDS("f", code);
}
