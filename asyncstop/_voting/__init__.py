"""The voting policies: synchronous state machines with no I/O and no clock."""
