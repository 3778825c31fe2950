"""One running engine: its process, the requests sent to it and what they show."""
