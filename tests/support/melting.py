"""What LAMMPS (22 July 2025) makes of the crystal of examples/lennard_jones.py, at size 5."""

# After so many steps, the means of an atom's kinetic and potential energy, and of its x . v.
LAMMPS_MELT = {
    10: (1.6577456404290085, -6.27328214924459, -0.7554192576170562),
    20: (0.9139846787557505, -5.535157424228615, -0.06468983781406547),
    30: (1.0617679225673824, -5.685968635146375, 0.10509404671379885),
    40: (1.0851283349531133, -5.710495406677265, 0.24093847918281952),
}
