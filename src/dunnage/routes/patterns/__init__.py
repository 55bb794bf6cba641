"""Who gets what: the places that pass between this rank and each of its peers."""
