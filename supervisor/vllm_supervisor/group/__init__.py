"""Carries the messages between the nodes of a group. `core.service` decides what they mean."""
