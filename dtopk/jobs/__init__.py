"""From files to files: reading inputs lazily, and writing results so that no work is lost."""
