"""The ODF dataset format: blocks, hashes, chain, storage, commit. Private to the package."""
