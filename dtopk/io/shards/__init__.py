"""Several files as one array: their checks, their order and their coordinates."""
