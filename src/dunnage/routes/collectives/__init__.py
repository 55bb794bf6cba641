"""A communicator's collectives, on numbers and on arrays of any library and device."""
