"""The tests under ``inside/`` need the stand-in, so only a process of their own collects them."""

collect_ignore = ["inside"]
