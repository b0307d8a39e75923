"""From a task function to a program: its variables, their names, and its losses."""
