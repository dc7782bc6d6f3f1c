"""One interface to metadata, on SQLite, etcd and Redis."""
