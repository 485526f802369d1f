"""What replaces the methods of the modules inside a tower. All of it can be traced."""
