"""Tables in files: finding, reading and writing them, in parts where they are large."""
