"""What FastAPI serves: the dashboard and its data, the metrics, and the OpenAPI page."""
