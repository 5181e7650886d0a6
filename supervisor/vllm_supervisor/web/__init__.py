"""The supervisor's own HTTP routes."""
