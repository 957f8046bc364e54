"""Other tools' result files, mapped to our definitions. What a file lacks stays absent."""
