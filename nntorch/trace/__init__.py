"""From a model to a program. All use of torch's private tracing machinery is in this package."""
