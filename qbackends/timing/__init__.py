"""``qbackends bench``: ``cases`` builds the layers, ``measure`` times them, and ``show`` prints."""
