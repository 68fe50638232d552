"""The parts of the tuner: its tree of branches, and the widget that shows it."""
