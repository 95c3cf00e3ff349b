"""From calls to a tape: plans, signatures, recording and flushing."""
