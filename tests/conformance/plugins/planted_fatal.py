"""A plugin that kills the process that imports it."""

import os

os._exit(3)
