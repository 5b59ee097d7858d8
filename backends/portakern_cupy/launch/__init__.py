"""Choose each operation's tiles, and fill in its kernels' jobs."""
