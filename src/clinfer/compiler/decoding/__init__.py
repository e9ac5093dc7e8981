"""A decoder's step plans: its graph for one chat, with the cache in pages, and then for many at once."""
