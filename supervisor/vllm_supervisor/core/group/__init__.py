"""What the nodes of a group tell each other, what each remembers, and which one is blamed."""
