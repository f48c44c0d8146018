from array import array
from types import SimpleNamespace

from qwen_runtime.cache.cache import Cache
from qwen_runtime.cache.pages import PagePool
from qwen_runtime.cache.snapshots import Snapshots


def test_claims_share_only_under_one_salt():
    store = SimpleNamespace(page_tokens=4, page_count=64, copy_page=lambda source, target: None)
    cache, tokens = Cache("file", PagePool(store, slots=1), [Snapshots(16)]), [7] * 9
    cache.pool.preallocate()

    def found(salt):
        claim = cache.open(tokens, 9, reuse=8, salt=salt)
        cached = len(claim.tokens)
        if not cached:
            cache.place(claim)
            cache.commit(claim, tokens[:8])
        cache.close(claim, keep=8)
        return cached

    salts = [b"", b"pirate", array("q", tokens[:4]).tobytes()]
    assert [found(salt) for salt in salts * 2] == [0, 0, 0, 8, 8, 8]
