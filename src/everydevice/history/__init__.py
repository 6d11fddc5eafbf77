"""Trunk runs, and verdicts drawn from them."""
