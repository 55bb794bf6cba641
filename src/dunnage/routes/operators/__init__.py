"""Halos and routes as linear maps between bare addresses, for frameworks to differentiate."""
