"""Results files: JSON Lines of our own, and JUnit XML from any runner."""
