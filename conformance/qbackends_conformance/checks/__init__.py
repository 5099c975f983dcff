"""The checks, in one file for each kind of fault."""
