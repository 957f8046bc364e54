"""From files to titled sections of text: one module a format."""
