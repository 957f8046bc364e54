"""What the commands do, and the settings that they take."""
