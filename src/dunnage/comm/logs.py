"""The logger "dunnage". At the level INFO it says which transports were chosen, and why."""

import logging

log = logging.getLogger("dunnage")
