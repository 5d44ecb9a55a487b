"""`SameDiff`: its variables, its namespaces, and how it runs and is stored."""
