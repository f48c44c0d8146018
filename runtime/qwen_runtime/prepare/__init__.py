"""From what a caller asks to the work that the engine runs. All that can be checked is checked here."""
