"""A session's life: which plan serves these inputs, from the cache, a bundle or the compiler."""
