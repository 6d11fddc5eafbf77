"""Ops, modules and catalogue entries as subjects of the checks."""
