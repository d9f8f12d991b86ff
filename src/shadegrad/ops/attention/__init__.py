"""Flash attention: forward, backward, and the cache that decoding reads."""
