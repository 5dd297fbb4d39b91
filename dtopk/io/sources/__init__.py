"""What a worker reads an array from: layouts that formats share, and decoding of their numbers."""
