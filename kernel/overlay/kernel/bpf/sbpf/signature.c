// SPDX-License-Identifier: GPL-2.0-only
/* The signature of a VM library, and the keys that may make one. */
#include <crypto/sha2.h>
#include <linux/cred.h>
#include <linux/fs.h>
#include <linux/key.h>
#include <linux/memfd.h>
#include <linux/sbpf.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/verification.h>

#include "internal.h"

#define NEEDED_SEALS	(F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK)

/* The header keeps a signature for a module or a program from passing here. */
struct signed_data {
	struct sbpf_signature_header header;
	u8 digest[SHA256_DIGEST_SIZE];
};

static const struct sbpf_signature_header header_v1 = {
	.magic = SBPF_SIGNATURE_MAGIC,
	.version = cpu_to_le32(SBPF_SIGNATURE_VERSION),
};

/* Root may add keys, and close the ring with KEYCTL_RESTRICT_KEYRING. */
static struct key *sbpf_keyring __ro_after_init;

static int hash_library(struct file *library, u8 *digest)
{
	int seals = memfd_get_seals(library);
	struct sha256_ctx ctx;
	loff_t pos = 0, size;
	ssize_t got;

	/* The bytes that we check have to be those that the caller maps. */
	if (seals < 0 || (seals & NEEDED_SEALS) != NEEDED_SEALS)
		return -ETXTBSY;
	if (!(library->f_mode & FMODE_READ))
		return -EBADF;
	size = i_size_read(file_inode(library));
	if (size > SBPF_MAX_LIBRARY_SIZE)
		return -EFBIG;
	/* kernel_read() warns about a file that it cannot read. */
	if (!library->f_op->read_iter || library->f_op->read)
		return -EBADF;

	void *buf __free(kfree) = kmalloc(PAGE_SIZE, GFP_KERNEL);

	if (!buf)
		return -ENOMEM;

	sha256_init(&ctx);
	while (pos < size) {
		got = kernel_read(library, buf, PAGE_SIZE, &pos);
		if (got <= 0)
			return got ?: -EIO;
		sha256_update(&ctx, buf, got);
		if (fatal_signal_pending(current))
			return -EINTR;
		cond_resched();
	}
	sha256_final(&ctx, digest);
	return 0;
}

static int verify_with(struct key *keyring, const struct signed_data *data,
		       const void *signature, u32 size)
{
	return verify_pkcs7_signature(data, sizeof(*data), signature + sizeof(header_v1),
				      size - sizeof(header_v1), keyring,
				      VERIFYING_UNSPECIFIED_SIGNATURE, NULL, NULL);
}

int sbpf_verify_library(struct file *library, const void __user *signature, u32 size)
{
	struct signed_data data = { .header = header_v1 };
	int err;

	BUILD_BUG_ON(sizeof(data) != 12 + SHA256_DIGEST_SIZE);

	if (size <= sizeof(header_v1) || size > SBPF_MAX_SIGNATURE_SIZE)
		return -EBADMSG;

	void *copy __free(kfree) = memdup_user(signature, size);

	if (IS_ERR(copy))
		return PTR_ERR(copy);
	if (memcmp(copy, &header_v1, sizeof(header_v1)))
		return -EBADMSG;

	err = hash_library(library, data.digest);
	if (err)
		return err;

	err = verify_with(sbpf_keyring, &data, copy, size);
	if (err == -ENOKEY)
		err = verify_with(VERIFY_USE_SECONDARY_KEYRING, &data, copy, size);

	switch (err) {
	case 0:
	case -ENOKEY:
	case -EKEYREJECTED:
	case -ENOPKG:
	case -ENOMEM:
		return err;
	default:
		/* The parsers have many errors, and ours must keep their meaning. */
		return -EBADMSG;
	}
}

static int __init sbpf_keyring_init(void)
{
	key_perm_t perm = KEY_POS_SEARCH | KEY_USR_VIEW | KEY_USR_READ | KEY_USR_WRITE |
			  KEY_USR_SEARCH | KEY_USR_SETATTR;
	struct key *keyring;

	keyring = keyring_alloc(".sbpf", GLOBAL_ROOT_UID, GLOBAL_ROOT_GID, current_cred(), perm,
				KEY_ALLOC_NOT_IN_QUOTA, NULL, NULL);
	/* NULL stands for the built-in keys, so a failure trusts no more than those. */
	if (IS_ERR(keyring))
		return PTR_ERR(keyring);
	sbpf_keyring = keyring;
	return 0;
}
late_initcall(sbpf_keyring_init);
