"""Arrays that are split over devices and ranks: rank 0 records, and all carry its commands out."""
