"""Where the nets lie: the map from users' units, box shapes, placements and spectra."""
