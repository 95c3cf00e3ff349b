"""From a tape to an XLA program."""
