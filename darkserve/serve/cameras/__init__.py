"""The cameras' coordinator: the one process that follows their file, deals them to engines, and sends their alerts."""
