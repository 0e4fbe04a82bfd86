"""The parts from which `replies.py` finds the answer in a reply. Start at `marks.py`."""
