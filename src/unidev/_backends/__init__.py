"""One module for each framework, imported only once the user has imported or named that framework."""
