from array import array

from qwen_runtime import Model
from scripted import engine_of


def test_claims_share_only_under_one_salt(export_of):
    cache, tokens = engine_of(Model(export_of("qwen3_5"))).runner.cache, [7] * 9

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
