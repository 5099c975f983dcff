"""Answers prompts, for the commands ``generate``, ``chat`` and ``serve``. All of it is private.

``prompts`` turns text or messages into tokens. A ``responder`` runs ``model.generate`` on them,
from a cache in ``prefixes`` if it has one, and ``text`` turns the new tokens into text. There is no
scheduler here: each answer has a thread, and the decoder batches the threads that call it.

The rest is the server, and needs the extra ``serve``. ``server`` listens, and ``app`` has the
routes. It checks a request against ``schema``, reads it as ``work``, runs that in ``slots``, finds
tool calls with ``tools`` and writes ``replies``.
"""
