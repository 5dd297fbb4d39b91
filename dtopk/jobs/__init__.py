"""A job from inputs to an output, planned so that no work is lost."""
