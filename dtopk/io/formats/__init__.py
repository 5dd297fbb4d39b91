"""The file formats. Each is a module with `open_shard`, which is imported only when needed."""
