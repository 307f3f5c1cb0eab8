"""What the sections share: settings, timing, new processes and Markdown tables.

Importing it loads nothing large, so it adds to no process's time or memory.
"""
