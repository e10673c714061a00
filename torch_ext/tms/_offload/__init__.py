"""Running a module in less memory than its weights take."""
