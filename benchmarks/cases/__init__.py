"""One module for each thing that is measured, with the processes that it starts and its table."""
