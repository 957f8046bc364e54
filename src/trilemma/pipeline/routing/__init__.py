"""Which plugins and which model a question goes to."""
