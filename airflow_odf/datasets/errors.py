"""What can go wrong with a dataset or the storage under it."""

from __future__ import annotations

from airflow_odf.errors import OdfError


class StorageError(OdfError):
    """Storage could not be reached, or refused a request. A write that raises this may still have happened."""

    recoverable = True


class HeadMoved(OdfError):
    """Another writer moved the head first. Nothing was committed."""

    recoverable = True


class DatasetNotFound(OdfError):
    """The location holds no ``refs/head``."""


class MissingFile(OdfError):
    """A block, slice or checkpoint that the chain names is not in storage."""


class CorruptFile(OdfError):
    """A stored file is not what the chain says it is."""


class InvalidIdentifier(OdfError):
    """Text or bytes that are no multihash or dataset id."""


class InvalidBlock(OdfError):
    """Bytes that are no metadata block, or a value that cannot be written as one."""


class InvalidChain(OdfError):
    """A block that may not follow the one before it."""


class IncompatibleSchema(OdfError):
    """A schema that ODF cannot store, or that may not replace the dataset's."""


class InvalidRecords(OdfError):
    """Records that may not be written as a slice."""
