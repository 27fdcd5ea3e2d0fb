"""Other libraries' functions, with their own arguments, defaults, layouts and results. One module for each library."""
