/* SPDX-License-Identifier: GPL-2.0-only */
/* Large copies under safefetch_payload(), which the cache pins or seals rather than repeat. */
#ifndef _SECURITY_SAFEFETCH_PAYLOAD_H
#define _SECURITY_SAFEFETCH_PAYLOAD_H

#include <linux/memcontrol.h>
#include <linux/mm.h>

#include "cache.h"

/* Whether the scope may pin another folio. Bytes that will not repeat are worth less. */
static __always_inline bool may_pin(struct safefetch_cache *cache, bool may_call)
{
	return safefetch_held(cache) < SAFEFETCH_MIN_ALLOWANCE ||
	       (may_call && (safefetch_state() & SAFEFETCH_REPEATS) &&
		safefetch_held(cache) < safefetch_allowance());
}

/*
 * Whether a fetch can go straight to @dst, which is then pinned or else the range
 * sealed: *@data says which. The region of metadata has room for a pin. Without
 * @may_call, this gives up where it would need a function.
 */
static __always_inline bool zero_copy(struct safefetch_cache *cache, u8 *dst, u8 **data,
				      bool may_call)
{
	struct safefetch_pin *pin = (struct safefetch_pin *)cache->meta.pos;
	struct folio *folio;

	if (!READ_ONCE(safefetch_zero_copy))
		return false;
	if (!(safefetch_state() & SAFEFETCH_STAGED))
		goto no_pin;

	/* Unlike virt_to_folio(), this need not allow for the kernel's image. */
	folio = pfn_folio(PHYS_PFN((unsigned long)dst - PAGE_OFFSET));
	*data = dst;
	if (cache->pins && cache->pins->folio == folio)
		return true;
	/* A reference would not keep kmalloc() memory from being reused. */
	if (page_has_type(&folio->page) || !may_pin(cache, may_call))
		goto no_pin;

	*pin = (struct safefetch_pin){ .next = cache->pins, .folio = folio };
	if (memcg_kmem_online() && !folio_memcg_kmem(folio) &&
	    !(may_call && safefetch_charge(pin)))
		return false;

	folio_get(folio);
	cache->meta.pos += sizeof(*pin);
	cache->pins = pin;
	cache->pinned += folio_size(folio);
	safefetch_state() |= SAFEFETCH_GROWN;
	return true;
no_pin:
	*data = SAFEFETCH_SEAL_PAYLOAD;
	return (safefetch_state() & SAFEFETCH_PAYLOAD) && !(safefetch_state() & SAFEFETCH_REPEATS);
}

#endif /* _SECURITY_SAFEFETCH_PAYLOAD_H */
