"""The voting policies: synchronous state machines with no I/O and no clock.

`voting.py` explains how the parts fit together.
"""
