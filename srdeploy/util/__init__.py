"""Files, the cache, downloads, progress, threads and processes."""
