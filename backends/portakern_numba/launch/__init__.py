"""Plan each operation's tasks, and fill in its jobs."""
