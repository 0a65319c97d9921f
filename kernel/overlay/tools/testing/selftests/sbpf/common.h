/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef SBPF_COMMON_H
#define SBPF_COMMON_H

#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/sbpf.h>
#include <openssl/cms.h>
#include <openssl/ec.h>
#include <openssl/sha.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "kselftest_harness.h"

/* Enough for an emulated CPU that runs KASAN and lockdep. */
#undef TEST_TIMEOUT_DEFAULT
#define TEST_TIMEOUT_DEFAULT 180

#define PTR(p) ((__u64)(uintptr_t)(p))
#define INSN(c, dst, src, o, i) ((struct bpf_insn){ c, dst, src, o, i })
#define ALL_SEALS (F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK)

/* The kernel hashes a library and never looks into it. This one ends within a page. */
static char library[10000] = "a library";

static inline long result_of(long ret)
{
	return ret < 0 ? -errno : ret;
}

static inline int sys_bpf(int cmd, union bpf_attr *attr)
{
	return result_of(syscall(__NR_bpf, cmd, attr, sizeof(*attr)));
}

static inline int write_file(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY), ret;

	if (fd < 0)
		return -errno;
	ret = result_of(write(fd, text, strlen(text)));
	close(fd);
	return ret < 0 ? ret : 0;
}

struct signer {
	EVP_PKEY *key;
	X509 *cert;
};

static inline struct signer new_signer(void)
{
	struct signer s = { EVP_EC_gen("P-256"), X509_new() };
	X509_NAME *name = X509_get_subject_name(s.cert);
	static int serial;

	X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, (void *)"sbpf selftest", -1, -1, 0);
	X509_set_issuer_name(s.cert, name);
	ASN1_INTEGER_set_uint64(X509_get_serialNumber(s.cert),
				(__u64)time(NULL) << 30 | getpid() << 8 | serial++);
	X509_gmtime_adj(X509_getm_notBefore(s.cert), 0);
	X509_gmtime_adj(X509_getm_notAfter(s.cert), 3600);
	X509_set_pubkey(s.cert, s.key);
	X509_sign(s.cert, s.key, EVP_sha256());
	return s;
}

/* Adds the certificate to .sbpf. Its private key ends with the test. */
static inline long trust(struct signer s)
{
	FILE *keys = fopen("/proc/keys", "r");
	unsigned char *der = NULL;
	int len = i2d_X509(s.cert, &der);
	long keyring = 0;
	char line[256];

	while (keys && fgets(line, sizeof(line), keys)) {
		if (strstr(line, " .sbpf: "))
			keyring = strtol(line, NULL, 16);
	}
	if (keys)
		fclose(keys);
	return result_of(syscall(__NR_add_key, "asymmetric", "", der, len, keyring));
}

/* Everything that BPF_SBPF_BLESS points to. */
struct request {
	union bpf_attr attr, prog;
	struct sbpf_fds fds;
	struct bpf_insn insns[9];
	unsigned char signature[1024];
	char log[4096];
};

static inline void sign_bytes(struct request *r, struct signer s, const void *data, int len)
{
	struct sbpf_signature_header header = { SBPF_SIGNATURE_MAGIC, SBPF_SIGNATURE_VERSION };
	int flags = CMS_BINARY | CMS_DETACHED | CMS_NOATTR | CMS_NOCERTS;
	CMS_ContentInfo *cms = CMS_sign(s.cert, s.key, NULL, BIO_new_mem_buf(data, len), flags);
	unsigned char *to = mempcpy(r->signature, &header, sizeof(header));

	r->attr.sbpf_bless.signature_size = sizeof(header) + i2d_CMS_ContentInfo(cms, &to);
}

static inline void sign_library(struct request *r, struct signer s)
{
	struct {
		struct sbpf_signature_header header;
		unsigned char digest[SHA256_DIGEST_LENGTH];
	} data = { { SBPF_SIGNATURE_MAGIC, SBPF_SIGNATURE_VERSION } };

	SHA256((void *)library, sizeof(library), data.digest);
	sign_bytes(r, s, &data, sizeof(data));
}

static inline int library_fd(int seals)
{
	int fd = memfd_create("library", MFD_ALLOW_SEALING);

	if (write(fd, library, sizeof(library)) < 0 || fcntl(fd, F_ADD_SEALS, seals))
		return -1;
	return fd;
}

/* A program that returns the byte at @offset of the region's first entry. */
static inline void read_byte_at(struct request *r, int offset)
{
	r->insns[0] = INSN(BPF_ST | BPF_MEM | BPF_W, 10, 0, -4, 0);
	r->insns[1] = INSN(BPF_ALU64 | BPF_MOV | BPF_X, 2, 10, 0, 0);
	r->insns[2] = INSN(BPF_ALU64 | BPF_ADD | BPF_K, 2, 0, 0, -4);
	r->insns[3] = INSN(BPF_LD | BPF_IMM | BPF_DW, 1, BPF_PSEUDO_MAP_IDX, 0, 0);
	r->insns[5] = INSN(BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_map_lookup_elem);
	r->insns[6] = INSN(BPF_JMP | BPF_JEQ | BPF_K, 0, 0, 1, 0);
	r->insns[7] = INSN(BPF_LDX | BPF_MEM | BPF_B, 0, 0, offset, 0);
	r->insns[8] = INSN(BPF_JMP | BPF_EXIT, 0, 0, 0, 0);
}

/* Fills in a request that the kernel grants, and returns who signed it. */
static inline struct signer prepare(struct __test_metadata *_metadata, struct request *r,
				    __u32 value_size, __u32 entries, __u32 flags)
{
	struct signer s = new_signer();

	memset(r, 0, sizeof(*r));
	ASSERT_LT(0, trust(s));
	sign_library(r, s);
	read_byte_at(r, 0);

	r->prog.prog_type = BPF_PROG_TYPE_SYSCALL;
	r->prog.prog_flags = BPF_F_SLEEPABLE;
	r->prog.insns = PTR(r->insns);
	r->prog.insn_cnt = ARRAY_SIZE(r->insns);
	r->prog.license = PTR("GPL");
	r->prog.fd_array = PTR(&r->fds);
	r->prog.log_buf = PTR(r->log);
	r->prog.log_size = sizeof(r->log);
	r->prog.log_level = 1;

	r->attr.sbpf_bless.signature = PTR(r->signature);
	r->attr.sbpf_bless.prog_attr = PTR(&r->prog);
	r->attr.sbpf_bless.prog_attr_size = sizeof(r->prog);
	r->attr.sbpf_bless.fds = PTR(&r->fds);
	r->attr.sbpf_bless.library_fd = library_fd(ALL_SEALS);
	r->attr.sbpf_bless.value_size = value_size;
	r->attr.sbpf_bless.max_entries = entries;
	r->attr.sbpf_bless.flags = flags;
	return s;
}

static inline int bless(struct request *r)
{
	return sys_bpf(BPF_SBPF_BLESS, &r->attr);
}

static inline int claim(int region_fd, __u32 flags)
{
	union bpf_attr attr;

	memset(&attr, 0, sizeof(attr));
	attr.sbpf_claim.region_fd = region_fd;
	attr.sbpf_claim.flags = flags;
	return sys_bpf(BPF_SBPF_CLAIM, &attr);
}

#endif /* SBPF_COMMON_H */
