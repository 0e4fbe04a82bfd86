"""Write an answer in one form, and say which answers are the same. Start at `canonical.py`."""
