"""From an image's bytes to its tensor: decoding, transform fusion, the kernel and the cache."""
