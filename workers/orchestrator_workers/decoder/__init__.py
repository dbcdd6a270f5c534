"""Text generation inside a replica: the paged KV cache, the scheduler and the decode loop."""
