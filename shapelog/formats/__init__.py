"""Other tools' files, one module per format. They are parsed, never evaluated."""
