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

/* Zero stands for "not found" in both. */
struct kernel_ids {
	uint32_t prog_type;
	uint32_t kfuncs[ARRAY_SIZE(image_kfuncs)];
};

/* In 32-bit words: what follows a type of each kind once, and for each member. */
static const struct {
	uint8_t fixed, each;
} btf_tails[] = {
	[BTF_KIND_INT] = { 1, 0 },	  [BTF_KIND_ARRAY] = { 3, 0 },
	[BTF_KIND_STRUCT] = { 0, 3 },	  [BTF_KIND_UNION] = { 0, 3 },
	[BTF_KIND_ENUM] = { 0, 2 },	  [BTF_KIND_FUNC_PROTO] = { 0, 2 },
	[BTF_KIND_VAR] = { 1, 0 },	  [BTF_KIND_DATASEC] = { 0, 3 },
	[BTF_KIND_DECL_TAG] = { 1, 0 },	  [BTF_KIND_ENUM64] = { 0, 3 },
};

static void btf_scan(const struct btf_header *header, struct kernel_ids *ids)
{
	const char *data = (const char *)header + header->hdr_len;
	const char *strings = data + header->str_off;
	const uint32_t *word = (const uint32_t *)(data + header->type_off);
	const uint32_t *end = word + header->type_len / sizeof(*word);

	for (uint32_t id = 1; word < end; id++) {
		const char *name = strings + word[0];
		/* Both fields are wider than older headers' macros know. */
		uint32_t kind = word[1] >> 24 & 0x7f, members = word[1] & 0xffffff;

		if (kind >= ARRAY_SIZE(btf_tails))
			return;
		word += sizeof(struct btf_type) / sizeof(*word);

		if (kind == BTF_KIND_FUNC && !memcmp(name, "bpf_", 4)) {
			for (size_t i = 0; i < ARRAY_SIZE(image_kfuncs); i++)
				if (name[4] == image_kfuncs[i][4] && !strcmp(name, image_kfuncs[i]))
					ids->kfuncs[i] = id;
		} else if (kind == BTF_KIND_ENUM && !strcmp(name, "bpf_prog_type")) {
			for (uint32_t i = 0; i < members; i++)
				if (!strcmp(strings + word[2 * i], "BPF_PROG_TYPE_ANYCALL"))
					ids->prog_type = word[2 * i + 1];
		}
		word += btf_tails[kind].fixed + btf_tails[kind].each * members;
	}
}

/* Returns 0, -ENOSYS if the kernel lacks AnyCall, or what kept us from looking. */
static int btf_find_ids(struct kernel_ids *ids)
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

	memset(ids, 0, sizeof(*ids));
	btf_scan(btf, ids);
	munmap(btf, st.st_size);

	for (size_t i = 0; i < ARRAY_SIZE(image_kfuncs); i++)
		if (!ids->kfuncs[i])
			return -ENOSYS;
	return ids->prog_type ? 0 : -ENOSYS;
}

#endif /* BTF_H */
