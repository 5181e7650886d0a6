"""Tells the world what happened. Nothing here can steer the lifecycle."""
