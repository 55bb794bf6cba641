"""Shards to and from files, and arrays that are kept in them."""
