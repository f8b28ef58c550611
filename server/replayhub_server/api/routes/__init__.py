"""The routes that FastAPI serves: management, metrics, monitoring and the OpenAPI page."""
