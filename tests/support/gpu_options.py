"""Engine options under which several test processes fit on one GPU. A single rank is a child process, as for users."""

SMALL = {
    "launcher": "auto",
    "max_batch_size": 8,
    "max_num_batched_tokens": 300,
    "kv_cache_bytes": 1 << 26,
    "adapter_cache_bytes": 1 << 26,
}
