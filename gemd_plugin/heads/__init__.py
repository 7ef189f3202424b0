"""The parts that heads are composed of, and the GEMD heads."""
