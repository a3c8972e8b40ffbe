"""Other tools' files, and what users type, as our values."""
