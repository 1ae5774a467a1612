"""The node's database: SQLite or Postgres, in tables named ``odf_*``."""
