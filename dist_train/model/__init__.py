"""From a task function to a built task: its variables, their names, and its losses."""
