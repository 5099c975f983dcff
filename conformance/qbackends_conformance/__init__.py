"""The conformance suite: it shows whether a backend is safe to serve.

Run it as ``qbackends conformance --backend NAME``, or from pytest::

    pytest --pyargs qbackends_conformance -p qbackends_conformance.options --backend NAME

Those two commands and the reports that they write are the public interface; the modules are not.
"""
