"""What every op of the catalogue is written, checked and registered with."""
