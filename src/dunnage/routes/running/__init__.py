"""The one engine between ranks: from a pattern and some fields to launches and messages."""
