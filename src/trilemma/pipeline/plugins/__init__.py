"""What an assistant consults before it answers."""
