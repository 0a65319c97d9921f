/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Find the program type and the kfuncs by name in the running kernel's BTF. */
#ifndef BTF_H
#define BTF_H

#include <errno.h>
#include <fcntl.h>
#include <linux/btf.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "image.h"

struct kernel_ids {
	uint32_t prog_type;
	uint32_t kfuncs[MAX_KFUNCS];
};

/* Both fields are wider than older headers' macros know. */
#define BTF_KINDS		128
#define KIND_OF(info)		((info) >> 24 & (BTF_KINDS - 1))
#define MEMBERS_OF(info)	((info) & 0xffffff)

#define TYPE_WORDS (sizeof(struct btf_type) / sizeof(uint32_t))

/* In 32-bit words: what follows a type of each kind once, and for each member. */
static const struct {
	uint8_t fixed, each;
} btf_tails[BTF_KINDS] = {
	[BTF_KIND_INT] = { 1, 0 },	  [BTF_KIND_ARRAY] = { 3, 0 },
	[BTF_KIND_STRUCT] = { 0, 3 },	  [BTF_KIND_UNION] = { 0, 3 },
	[BTF_KIND_ENUM] = { 0, 2 },	  [BTF_KIND_FUNC_PROTO] = { 0, 2 },
	[BTF_KIND_VAR] = { 1, 0 },	  [BTF_KIND_DATASEC] = { 0, 3 },
	[BTF_KIND_DECL_TAG] = { 1, 0 },	  [BTF_KIND_ENUM64] = { 0, 3 },
};

/* A type's id is its place in the list, so there is no way to it but past the others. */
struct btf_cursor {
	const uint32_t *type, *end;
	const char *strings;
	uint32_t strings_size, id;
};

/* A kind of type that is newer than this table would derail the cursor. */
static const char *btf_string(const struct btf_cursor *at, uint32_t offset)
{
	return offset < at->strings_size ? at->strings + offset : "";
}

static inline void btf_advance(struct btf_cursor *at)
{
	uint32_t info = at->type[1], kind = KIND_OF(info);

	at->type += TYPE_WORDS + btf_tails[kind].fixed + btf_tails[kind].each * MEMBERS_OF(info);
	at->id++;
}

/* How many types to pass over between two looks at a name. */
#define BTF_STRIDE 256

/*
 * The kernel sorts its types by name. Go on from the last look that came before
 * name, without reading the names in between.
 */
static void btf_skip_to(struct btf_cursor *at, const char *name)
{
	struct btf_cursor ahead = *at;

	while (strcmp(btf_string(at, ahead.type[0]), name) < 0) {
		*at = ahead;
		for (int i = 0; i < BTF_STRIDE; i++) {
			btf_advance(&ahead);
			if (ahead.type >= ahead.end)
				return;
		}
	}
}

/* Find a type at the cursor or after it. Returns false if the list ends first. */
static bool btf_find(struct btf_cursor *at, const char *name, uint32_t kind)
{
	for (btf_skip_to(at, name); at->type < at->end; btf_advance(at))
		if (KIND_OF(at->type[1]) == kind && !strcmp(btf_string(at, at->type[0]), name))
			return true;
	return false;
}

/* The kfuncs of an image are in the order of their names, and all come before the enum. */
static bool btf_scan(const struct btf_header *header, const struct image *image,
		     struct kernel_ids *ids)
{
	const char *data = (const char *)header + header->hdr_len;
	struct btf_cursor at = {
		.type = (const uint32_t *)(data + header->type_off),
		.end = (const uint32_t *)(data + header->type_off + header->type_len),
		.strings = data + header->str_off,
		.strings_size = header->str_len,
		.id = 1,
	};
	const uint32_t *member;

	for (size_t i = 0; i < image->kfunc_count; i++) {
		if (!btf_find(&at, image->kfuncs[i], BTF_KIND_FUNC))
			return false;
		ids->kfuncs[i] = at.id;
	}

	if (!btf_find(&at, "bpf_prog_type", BTF_KIND_ENUM))
		return false;
	member = at.type + TYPE_WORDS;
	for (uint32_t i = 0; i < MEMBERS_OF(at.type[1]); i++, member += 2) {
		if (!strcmp(btf_string(&at, member[0]), "BPF_PROG_TYPE_ANYCALL")) {
			ids->prog_type = member[1];
			return true;
		}
	}
	return false;
}

/* Returns 0, -ENOSYS if the kernel lacks AnyCall, or what kept us from looking. */
static int btf_find_ids(const struct image *image, struct kernel_ids *ids)
{
	int fd = open("/sys/kernel/btf/vmlinux", O_RDONLY | O_CLOEXEC);
	void *btf = MAP_FAILED;
	struct stat st;
	int error;

	if (fd < 0)
		return -errno;
	if (!fstat(fd, &st))
		btf = mmap(NULL, st.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
	error = errno;
	close(fd);
	/* Every kernel with AnyCall lets its BTF be mapped. */
	if (btf == MAP_FAILED)
		return error == ENODEV ? -ENOSYS : -error;

	error = btf_scan(btf, image, ids) ? 0 : -ENOSYS;
	munmap(btf, st.st_size);
	return error;
}

#endif /* BTF_H */
