"""Decides for the service as a whole, which has one engine or two.

Each engine has its own state machine, and stays in its *slot*: its devices and its socket. Two
things move between the slots:

- The *active* engine takes the requests. The other one is the standby.
- The *primary* engine has the history. Only its faults add steps and spend restarts, so the ladder
  is climbed exactly as it would be with one engine. The other one is the *secondary*.

The two are the same engine, except while the secondary stands in for a primary that has failed.
"""
