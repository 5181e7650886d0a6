"""Wires the core to the machine: one event queue, and the tasks that carry out its effects."""
