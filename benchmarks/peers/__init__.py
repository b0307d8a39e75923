"""The contestants. Each module has `build(workload, **options)`."""
