"""Indexing shards, and copying parts of them within a rank and between ranks."""
