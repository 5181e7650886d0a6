"""Follows the streams of three protocols, so that a new engine can continue them."""
