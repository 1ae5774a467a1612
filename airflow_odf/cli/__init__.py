"""The ``odf`` command. Private to the package."""
