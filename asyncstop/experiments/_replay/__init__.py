"""Comparing policies on recorded traces."""
