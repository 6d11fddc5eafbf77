"""One small function for each property of a subject."""
