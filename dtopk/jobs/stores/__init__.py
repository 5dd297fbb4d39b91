"""Where an output is kept: checking its place, replacing what is there, and resuming a store."""
