"""What every layer shares: checks, defaults, the order of values, and boxes."""
