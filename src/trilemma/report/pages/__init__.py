"""Reports to hand over. A page says what is shown; HTML, Markdown and JUnit each write it out."""
