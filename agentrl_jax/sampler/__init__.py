"""Generation, the episode runner, and where they run."""
