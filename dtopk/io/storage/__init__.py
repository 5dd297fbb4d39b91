"""Where bytes lie: paths and URLs, listings, and how to tell that a file has changed."""
