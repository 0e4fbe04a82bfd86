"""Voting on free text.

1. `extractor.py` finds the sentences that answer, and `terms.py` splits them into terms.
2. `statement.py` settles the pairs that are plainly the same, or that differ in a fact.
3. A judge decides the rest: a chat model (`model_judge.py`) or a local one (`local_judge.py`).
"""
