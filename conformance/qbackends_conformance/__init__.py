"""The conformance suite: pytest tests that show whether a plugin's parts are safe to use.

Run it as ``qbackends conformance --backend NAME``, or from pytest::

    pytest --pyargs qbackends_conformance -p qbackends_conformance.options --backend NAME

Those two commands and the reports that they write are the public interface; the modules are not.
The tests are in ``checks``, and ``conftest`` gives them their subjects. The command's
``supervisor`` starts one pytest for each backend, as a ``worker`` that reports each result.
"""
