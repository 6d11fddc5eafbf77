"""The vocabulary that every layer shares. Imports neither torch nor pytest."""
