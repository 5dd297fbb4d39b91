"""Arrays in storage: finding them in files of any format, and reading them lazily."""
