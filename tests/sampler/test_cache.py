from hypothesis import given
from hypothesis import strategies as st

from agentrl_jax.sampler.cache import PrefixCache
from agentrl_jax.testing import seeded


@seeded(200)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=5), st.integers(0, 1), st.booleans()), max_size=40
    )
)
def test_under_eviction_a_slot_still_stands_for_one_prefix(requests):
    cache, held, meaning = PrefixCache(15), [], {}
    for tokens, leaving, ahead in requests:
        if len(held) == 3:
            cache.release(held.pop(leaving)[1])
        known = cache.match(tokens)
        assert [meaning[slot] for slot in known] == [tokens[: n + 1] for n in range(len(known))]
        cache.hold(known)
        if ahead:  # as a stride does, for tokens that may turn out to be known, or never to come
            cache.release(known)
            cache.hold(known := known[:1])
        taken = cache.take(5 - len(known)) if ahead else None
        held.append((tokens, cache.extend(known, tokens[len(known) :], taken)))
        meaning |= {slot: tokens[: n + 1] for n, slot in enumerate(held[-1][1])}
        assert all(cache.match(tokens).tolist() == path.tolist() for tokens, path in held)
        assert cache.held == len({slot for _, path in held for slot in path})
