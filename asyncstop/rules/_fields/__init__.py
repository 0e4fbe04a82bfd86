"""Voting on objects, field by field."""
