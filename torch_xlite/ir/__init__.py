"""What a tape is made of, and the graphs that it becomes: of ops, and then of primitives."""
